//! Where the tensors of a case lie in its one block of memory.

use heedful::{DType, Layout};

use super::Case;
use super::memory::{ALIGNMENT, Region};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Q,
    K,
    V,
    Out,
}

impl Role {
    pub(crate) const ALL: [Self; 4] = [Self::Q, Self::K, Self::V, Self::Out];
    pub(crate) const INPUTS: [Self; 3] = [Self::Q, Self::K, Self::V];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Axis {
    Batch,
    Length,
    Head,
    Channel,
}

impl Axis {
    pub(crate) const ALL: [Self; 4] = [Self::Batch, Self::Length, Self::Head, Self::Channel];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    /// `blhd`.
    Dense,
    /// `bhld`.
    HeadsFirst,
    /// `lbhd`.
    LengthFirst,
    /// `bhdl`.
    LengthLast,
    /// `bhld`, with this many unused positions after each head.
    Cache(usize),
    /// The start of a dense tensor that is this much longer on one axis.
    Padded(Axis, usize),
    /// Dense, this many elements past an aligned address.
    Offset(usize),
    /// Every second index of one axis.
    Spread(Axis),
    /// A stride of zero.
    Broadcast(Axis),
    /// A negative stride.
    Reversed(Axis),
    /// Dense, but with this stride on each axis of size one, where it must not matter.
    IdleStride(isize),
    /// The last index of one axis lies over 2^31 elements past its first. All `Far` tensors share the gaps, so they
    /// must have one shape.
    Far(Axis),
    /// Some heads of one dense tensor, which all `Packed` tensors share, as after a fused projection.
    Packed,
    /// The first channels of k. For v only.
    InKeys,
}

impl Placement {
    /// The strides, and how many elements the lowest one lies past an aligned address.
    fn strides(self, shape: [usize; 4]) -> ([isize; 4], usize) {
        let resized = |axis: Axis, size: fn(usize, usize) -> usize, by: usize| {
            let mut shape = shape;
            shape[axis as usize] = size(shape[axis as usize], by);
            shape
        };
        let with = |mut strides: [isize; 4], axis: Axis, change: &dyn Fn(isize) -> isize| {
            strides[axis as usize] = change(strides[axis as usize]);
            strides
        };
        let collapsed = |axis| nested(resized(axis, usize::min, 1), BLHD);
        let strides = match self {
            Self::Dense | Self::Packed | Self::InKeys => nested(shape, BLHD),
            Self::Offset(elements) => return (nested(shape, BLHD), elements),
            Self::HeadsFirst => nested(shape, BHLD),
            Self::LengthFirst => nested(shape, [1, 0, 2, 3]),
            Self::LengthLast => nested(shape, [0, 2, 3, 1]),
            Self::Cache(unused) => nested(resized(Axis::Length, usize::saturating_add, unused), BHLD),
            Self::Padded(axis, by) => nested(resized(axis, usize::saturating_add, by), BLHD),
            Self::Spread(axis) => with(nested(resized(axis, usize::saturating_mul, 2), BLHD), axis, &|step| 2 * step),
            Self::Broadcast(axis) => with(collapsed(axis), axis, &|_| 0),
            Self::Reversed(axis) => with(nested(shape, BLHD), axis, &|step| -step),
            Self::IdleStride(idle) => {
                std::array::from_fn(|axis| if shape[axis] == 1 { idle } else { nested(shape, BLHD)[axis] })
            }
            Self::Far(axis) => {
                let step = (1usize << 31).div_ceil(shape[axis as usize] - 1).next_multiple_of(ALIGNMENT) + ALIGNMENT;
                with(collapsed(axis), axis, &|_| step as isize)
            }
        };
        (strides, 0)
    }
}

const BLHD: [usize; 4] = [0, 1, 2, 3];
const BHLD: [usize; 4] = [0, 2, 1, 3];

/// Dense strides, with the axes in `order` from slowest to fastest.
fn nested(shape: [usize; 4], order: [usize; 4]) -> [isize; 4] {
    let (mut strides, mut step) = ([0; 4], 1);
    for axis in order.into_iter().rev() {
        strides[axis] = step;
        step *= shape[axis].max(1) as isize;
    }
    strides
}

/// The place of each tensor, with poison before and after it.
pub(super) struct Arrangement {
    pub tensors: [Region; 4],
    pub lse: Option<Region>,
    pub bytes: usize,
}

impl Arrangement {
    pub(super) fn of(case: &Case) -> Self {
        let mut bytes = 0;
        let mut reserve = |dtype: DType, shape, (strides, offset): ([isize; 4], usize)| {
            let layout = Layout::strided(dtype, shape, strides).unwrap();
            let (span, size) = (layout.span(), dtype.size());
            // Wide enough that a step too far along the sequence lands in it.
            let margin = (strides[1].unsigned_abs().min(1 << 16) * size).next_multiple_of(ALIGNMENT) + 4 * ALIGNMENT;
            let lowest = bytes + margin + offset * size;
            bytes = (lowest + span.len() * size + margin).next_multiple_of(ALIGNMENT);
            Region { first: lowest + span.start.unsigned_abs() * size, layout }
        };

        let packed = Role::ALL.into_iter().filter(|&role| case.placements[role as usize] == Placement::Packed);
        let pack_shape = packed
            .map(|role| case.shape(role))
            .fold([0; 4], |[_, l, h, d], shape| [shape[0], l.max(shape[1]), h + shape[2], d.max(shape[3])]);
        let mut pack = reserve(case.dtype, pack_shape, Placement::Dense.strides(pack_shape));

        let mut far: Option<Region> = None;
        let mut tensors: Vec<Region> = Vec::new();
        for (role, placement) in Role::ALL.into_iter().zip(case.placements) {
            let shape = case.shape(role);
            let within = |whole: Region| Region {
                layout: Layout::strided(case.dtype, shape, whole.layout.strides()).unwrap(),
                ..whole
            };
            tensors.push(match placement {
                Placement::InKeys => within(tensors[Role::K as usize]),
                Placement::Packed => {
                    let slice = within(pack);
                    pack.first += shape[2] * pack_shape[3] * case.dtype.size();
                    slice
                }
                Placement::Far(axis) => {
                    // Room in each gap for a slice of every tensor, with poison between.
                    let slice = shape.iter().product::<usize>() / shape[axis as usize];
                    let pitch = (2 * slice).next_multiple_of(ALIGNMENT);
                    let (strides, _) = placement.strides(shape);
                    let whole =
                        far.get_or_insert_with(|| reserve(case.dtype, shape, (strides, Role::ALL.len() * pitch)));
                    whole.first -= pitch * case.dtype.size();
                    *whole
                }
                _ => reserve(case.dtype, shape, placement.strides(shape)),
            });
        }

        // The log-sum-exp need not be aligned either, so it follows the output in that.
        let lse_placement = match case.placements[Role::Out as usize] {
            offset @ Placement::Offset(_) => offset,
            _ => Placement::Dense,
        };
        let lse_shape = [case.batch, case.kv_heads * case.group, case.q_len, 1];
        let lse = case.lse.then(|| reserve(DType::F32, lse_shape, lse_placement.strides(lse_shape)));
        Self { tensors: tensors.try_into().unwrap(), lse, bytes }
    }
}
