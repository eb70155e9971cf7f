//! The warp that issues every product.
//!
//! For each consumer in turn, a step starts this block's S and then the last block's P·V. The tensor cores so have work
//! while a consumer reads its S. The pipeline never drains between tiles: a tile's first S is started with the last P·V
//! of the tile before.

use heedful_ptx::Kernel;
use heedful_ptx::pipeline::Lease;
use heedful_ptx::tile::Right;

use super::{Forward, Matrices};

use crate::kernels::persistent::producer::Pipelines;

impl Forward {
    /// Returns when nothing uses tensor memory any more.
    pub(super) fn issue_products<'k>(&self, k: &'k Kernel, pipelines: Pipelines<'_, 'k>, matrices: Matrices<'k>) {
        let Matrices { s, p, o, .. } = matrices;
        let (s_baton, o_baton) = (matrices.s_baton.issuer(), matrices.o_baton.issuer());
        let (queries, keys, values) = (pipelines.queries.reader(), pipelines.keys.reader(), pipelines.values.reader());
        // Whether there is a last block, and whether it follows others of its tile.
        let (has_p, accumulates) = (k.var(false), k.var(false));
        // O += P·V
        let issue_pv = |consumer: u32, values: Right<'k>| {
            let own = k.value(consumer as i32);
            o_baton.hold(consumer, || o.nth(own).add_product(p.nth(own), values, accumulates.get()));
        };

        pipelines.jobs.follow(|job| {
            let queries: [Lease<'k>; 2] = [queries.next(), queries.next()];
            job.blocks(None).for_each(|block| {
                // S = Q·Kᵀ
                let issue_s = |consumer: u32, keys: Right<'k>| {
                    let queries = &queries[consumer as usize];
                    s_baton.hold(consumer, || s.set_to_product(queries.tile(), keys, self.negates));
                    queries.release_after_products_if(block.next.lt(job.tile.first_key));
                };
                // The second consumer's products take the leases, and so release them.
                let step = |adds_values: bool| {
                    let keys = keys.next();
                    issue_s(0, keys.tile().transposed().into());
                    let values = adds_values.then(|| values.next());
                    values.iter().for_each(|values| issue_pv(0, values.tile().into()));
                    issue_s(1, keys.transposed());
                    values.into_iter().for_each(|values| issue_pv(1, values.into()));
                };
                k.if_(has_p.get().uniform(), || step(true)).otherwise(|| step(false));
                has_p.set(true);
                accumulates.set(block.key.ne(job.tile.last_key));
            });
        });

        // Other CTAs may have drawn every tile.
        k.if_(has_p.get().uniform(), || {
            let values = values.next();
            issue_pv(0, values.tile().into());
            issue_pv(1, values.into());
        });
        k.if_(has_p.get().uniform(), || o_baton.recall());
    }
}
