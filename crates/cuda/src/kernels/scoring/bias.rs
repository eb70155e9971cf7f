//! A bias that arrives by TMA, in tiles that have a row for each query.

use heedful_core::{Attention, DeviceView, Extra, Layout, Tensor};

use crate::kernels::persistent::maps::HeadMap;
use crate::plan::Access;

/// The bias as `[batch, q_len, heads, slots]`, if it has q's 16 bits for each query and slot.
fn as_rows(attention: &Attention<DeviceView>) -> Option<DeviceView> {
    let (problem, bias) = (attention.problem(), attention.extras().get(Extra::Bias)?);
    let ([batch, heads, rows, slots], [per_batch, per_head, per_row, per_slot]) =
        (bias.layout().shape(), bias.layout().strides());
    let dtype = Some(bias.layout().dtype()).filter(|dtype| dtype.size() == 2)?;
    let layout = Layout::strided(dtype, [batch, rows, heads, slots], [per_batch, per_row, per_head, per_slot]).ok()?;
    DeviceView::new(bias.address(), layout).ok().filter(|_| [rows, slots] == [problem.q_len(), problem.kv_len()])
}

/// Whether TMA can read the bias where it lies. That changes the tiling, which a deterministic call's lengths must not.
pub(crate) fn suits_tma(attention: &Attention<DeviceView>) -> bool {
    let fits = |rows: DeviceView| !rows.layout().is_empty() && Access::TmaHead.takes(&rows);
    !attention.problem().options().deterministic && as_rows(attention).is_some_and(fits)
}

/// The map of a bias that [suits TMA](suits_tma), whose boxes have so many `queries`.
pub(crate) fn map(attention: &Attention<DeviceView>, queries: u32) -> Option<HeadMap> {
    as_rows(attention).map(|rows| HeadMap::new(&rows, queries, false))
}
