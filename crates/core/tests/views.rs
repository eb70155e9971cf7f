//! A view never reaches outside its slice.

use heedful_core::{DType, Error, Layout, Tensor, View, ViewMut};
use proptest::array::uniform4;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

fn indices([b, l, h, d]: [usize; 4]) -> impl Iterator<Item = [usize; 4]> {
    (0..b * l * h * d).map(move |n| [n / d / h / l, n / d / h % l, n / d % h, n % d])
}

/// Where an element lies in the slice, in numbers too wide to overflow.
fn position(index: [usize; 4], strides: [isize; 4], offset: usize) -> i128 {
    offset as i128 + index.iter().zip(strides).map(|(&at, stride)| at as i128 * stride as i128).sum::<i128>()
}

fn any_stride() -> impl Strategy<Value = isize> {
    prop_oneof![20 => -9..10isize, 1 => select(&[isize::MIN, isize::MAX, 1 << 62, -1 << 62])]
}

fn any_size() -> impl Strategy<Value = usize> {
    select(&[0, 1, 2, 1 << 31, 1 << 32, 1 << 63, usize::MAX])
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn a_view_exists_exactly_when_all_its_elements_do(
        shape in uniform4(prop_oneof![1 => Just(0), 20 => 1..4usize]),
        strides in uniform4(any_stride()),
        offset in prop_oneof![20 => 0..40usize, 1 => Just(usize::MAX)],
        held in 0..60u8,
    ) {
        // Strides that overflow are refused even beside an empty axis.
        prop_assume!(!shape.contains(&0) || Layout::strided(DType::F32, shape, strides).is_ok());
        let mut data: Vec<f32> = (0..held).map(f32::from).collect();
        let inside = indices(shape).all(|index| (0..held.into()).contains(&position(index, strides, offset)));
        prop_assert_eq!(ViewMut::strided(&mut data, shape, strides, offset).is_ok(), inside);
        prop_assert_eq!(View::strided(&data, shape, strides, offset).is_ok(), inside);

        if let Ok(view) = View::strided(&data, shape, strides, offset) {
            for index @ [b, l, h, d] in indices(shape) {
                prop_assert_eq!(view.get(index), position(index, strides, offset) as f32);
                prop_assert_eq!(view.transposed().get([b, h, l, d]), view.get(index));
            }
        }
    }

    #[test]
    fn enormous_shapes_never_wrap_around(shape in uniform4(any_size()), strides in uniform4(any_stride())) {
        let elements = shape.iter().fold(1u128, |count, &size| count.saturating_mul(size as u128));
        if let Ok(layout) = Layout::strided(DType::F16, shape, strides) {
            prop_assert_eq!(layout.len() as u128, elements);
            prop_assert!(layout.span().len() <= isize::MAX as usize / 2);
        }
        prop_assert!(View::new(&[0.0f32; 4], shape).is_err() || elements == 4);
    }
}

#[test]
fn a_dense_view_takes_the_whole_slice() {
    let mut data = [0.0f32; 25];
    assert_eq!(View::new(&data[..24], [1, 2, 3, 4]).unwrap().layout().strides(), [24, 12, 4, 1]);
    for held in [23, 25] {
        let error = ViewMut::new(&mut data[..held], [1, 2, 3, 4]).unwrap_err();
        assert_eq!(error, Error::SliceLength { shape: [1, 2, 3, 4], needed: 24, held });
    }
}

#[test]
fn a_write_lands_on_one_element() {
    let mut data = [0.0f32; 6];
    ViewMut::strided(&mut data, [1, 2, 3, 1], [0, -3, 1, 0], 3).unwrap().transposed().set([0, 2, 1, 0], 1.0);
    assert_eq!(data, [0.0, 0.0, 1.0, 0.0, 0.0, 0.0]);
}

#[test]
#[should_panic(expected = "index [0, 0, 0, 2] is outside shape [1, 2, 1, 2]")]
fn an_index_outside_the_shape_panics_even_inside_the_slice() {
    View::new(&[0.0f32; 4], [1, 2, 1, 2]).unwrap().get([0, 0, 0, 2]);
}
