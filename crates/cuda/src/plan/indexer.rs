//! The plan of an indexer.

use heedful_core::{DeviceView, Indexer, Result};

use super::{Plan, PlanBuilder};
use crate::Card;
use crate::kernels::indexer;

impl Plan {
    /// Plans an indexer on `card`.
    pub fn indexer(card: &Card, indexer: &Indexer<DeviceView>, out: DeviceView) -> Result<Self> {
        indexer.check_output(&out)?;
        card.check_usable()?;
        let mut builder = PlanBuilder::new(card);
        indexer::plan(&mut builder, indexer, &out)?;
        Ok(builder.finish())
    }
}
