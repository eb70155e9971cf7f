//! Block masks: making them, and what calls skip. The conformance suite has the results of those calls.

mod made;
mod random;
mod skipped;

use heedful_core::{BlockMasking, MaskMod, Progress, Result, View, ViewMut};
use heedful_cpu::Cpu;

fn threads(count: usize) -> Cpu {
    Cpu::new().with_threads(count.try_into().unwrap())
}

fn words(masking: &BlockMasking<View<'_>>, make: impl FnOnce(ViewMut<'_>) -> Result<()>) -> Vec<i32> {
    let mut words = vec![0; masking.shape().iter().product()];
    make(ViewMut::new(&mut words, masking.shape()).unwrap()).unwrap();
    words
}

fn made_by(cpu: &Cpu, masking: &BlockMasking<View<'_>>) -> Vec<i32> {
    words(masking, |out| cpu.block_mask(masking, out, Progress::NONE))
}

/// Tokens are the pixels of an image, and each sees those within 6 across and down.
fn neighbours(side: usize) -> MaskMod {
    let function = MaskMod::new(|f, at| {
        let (query, key, side) = (at.query, at.key, f.argument(side as i32));
        (query.floor_div(side) - key.floor_div(side)).abs().le(6) & (query.modulo(side) - key.modulo(side)).abs().le(6)
    });
    function.unwrap()
}
