//! Argmax and argmin.

use heedful::{DType, Device, Error, ErrorKind, Result, Tensor, View};

use super::{DTYPES, Memory, Test};
use crate::rig::{Role, Verdict, noise};

pub(super) const TESTS: &[Test] = &[
    ("ties_and_nans", ties_and_nans),
    ("a_winner_in_any_lane", a_winner_in_any_lane),
    ("any_axis_and_strides", any_axis_and_strides),
    ("no_axis_is_left", no_axis_is_left),
    ("empty_axes_and_bad_calls", empty_axes_and_bad_calls),
];

pub(super) const ON_DEVICE_POINTERS: &[Test] = &[
    #[cfg(feature = "cuda")]
    ("search_on_device_pointers", search_on_device_pointers),
];

/// The argmax and the argmin.
fn extremes(device: &Device, values: View<'_>, axis: usize) -> Result<[Vec<i64>; 2]> {
    let others = values.layout().shape().into_iter().enumerate().filter(|&(other, _)| other != axis);
    let count = others.map(|(_, size)| size).product();
    let (mut largest, mut smallest) = (vec![-1; count], vec![-1; count]);
    device.argmax(values, axis, &mut largest)?;
    device.argmin(values, axis, &mut smallest)?;
    Ok([largest, smallest])
}

fn ties_and_nans(device: &Device) -> Verdict {
    const INF: f32 = f32::INFINITY;
    let cases: [(&[f32], i64, i64); 8] = [
        (&[5.0], 0, 0),
        (&[f32::NAN], 0, 0),
        (&[1.0, 3.0, 3.0, 1.0], 1, 0),
        (&[-0.0, 0.0], 0, 0),
        (&[0.0, -0.0], 0, 0),
        (&[-INF, -INF, -INF], 0, 0),
        (&[1.0, INF, -INF, INF, -INF], 1, 2),
        (&[INF, -INF, -f32::NAN, f32::NAN], 2, 2),
    ];
    for (dtype, (line, largest, smallest)) in itertools::iproduct!(DTYPES, cases) {
        let memory = Memory::new(dtype, line.iter().copied());
        let found = extremes(device, memory.view([1, 1, 1, line.len()])?, 3)?;
        assert_eq!(found, [[largest], [smallest]], "{line:?} in {dtype}");
    }
    // Subnormal numbers are not zeros.
    assert_eq!(extremes(device, View::new(&[0.0, 1e-44, -1e-44], [1, 1, 1, 3])?, 3)?, [[1], [2]]);
    Ok(())
}

/// Row `i` has its first winner at `i`, and an equal at every later place.
fn a_winner_in_any_lane(device: &Device) -> Verdict {
    const SIDE: usize = 70;
    for (winner, end) in [(2.0, 0), (-2.0, 1), (f32::NAN, 0), (f32::NAN, 1)] {
        let values: Vec<_> = (0..SIDE * SIDE).map(|at| if at % SIDE >= at / SIDE { winner } else { 1.0 }).collect();
        let found = &extremes(device, View::new(&values, [1, 1, SIDE, SIDE])?, 3)?[end];
        assert_eq!(*found, Vec::from_iter(0..SIDE as i64), "for {winner}");
    }
    Ok(())
}

fn any_axis_and_strides(device: &Device) -> Verdict {
    let shape = [2, 3, 37, 4];
    for (dtype, strides, offset) in
        [(DType::F32, [444, 148, 4, 1], 0), (DType::F16, [1, -2, 6, -222], 700), (DType::BF16, [0, 500, 11, 2], 5)]
    {
        // Whole numbers, so that there are ties.
        let memory = Memory::new(dtype, (0..1500).map(|at| noise(2, Role::K, [0, at, 0, 0]).round()));
        let values = memory.strided(shape, strides, offset)?;
        for axis in 0..4 {
            let starts = itertools::iproduct!(0..2, 0..3, 0..37, 0..4).map(<[usize; 4]>::from);
            let first_least = |start: [usize; 4], sign: i32| {
                let at = |position| std::array::from_fn(|other| if other == axis { position } else { start[other] });
                (0..shape[axis]).min_by_key(|&position| sign * values.get(at(position)) as i32).unwrap() as i64
            };
            let expected: [Vec<_>; 2] = [-1, 1].map(|sign| {
                starts.clone().filter(|start| start[axis] == 0).map(|start| first_least(start, sign)).collect()
            });
            assert_eq!(extremes(device, values, axis)?, expected, "along axis {axis} of {dtype}");
        }
    }
    Ok(())
}

/// A kernel that is given the remaining axes as a buffer gets one of no bytes here, on which Metal's validation aborts.
fn no_axis_is_left(device: &Device) -> Verdict {
    assert_eq!(extremes(device, View::vector(&[2.0f32, 7.0, -1.0]), 3)?, [[1], [2]]);
    let scalar = View::strided(&[2.0f32], [1; 4], [0; 4], 0)?;
    for axis in 0..4 {
        assert_eq!(extremes(device, scalar, axis)?, [[0], [0]]);
    }
    Ok(())
}

fn empty_axes_and_bad_calls(device: &Device) -> Verdict {
    let empty = |shape| View::new::<f32>(&[], shape);
    assert_eq!(extremes(device, empty([2, 0, 1, 3])?, 3)?, [[0i64; 0]; 2]);
    assert_eq!(extremes(device, empty([2, 0, 1, 3])?, 1), Err(Error::EmptyAxis { axis: 1 }));
    assert_eq!(extremes(device, empty([0, 0, 1, 3])?, 1), Err(Error::EmptyAxis { axis: 1 }));

    let (values, too_long) =
        (View::new(&[1.0; 6], [1, 1, 2, 3])?, View::strided(&[1.0], [1, 1, 1, 1 << 31], [0; 4], 0)?);
    for (values, axis, len) in [(values, 4, 6), (values, 3, 3), (values, 3, 1), (too_long, 3, 1)] {
        let mut indices = vec![-1; len];
        assert_eq!(
            device.argmax(values, axis, &mut indices).map_err(|error| error.kind()),
            Err(ErrorKind::InvalidInput)
        );
        assert_eq!(indices, vec![-1; len]);
    }
    Ok(())
}

#[cfg(feature = "cuda")]
fn search_on_device_pointers(_: &Device) -> Verdict {
    use heedful::Layout;
    use heedful::cuda::{DeviceView, Gpu};

    let (gpu, resources) = (Gpu::open(0)?, heedful_cuda::Gpu::open(0)?);
    let (memory, stream) =
        (resources.upload(&[3.0, f32::NAN, 1.0, f32::NAN, 2.0, f32::NAN, 5.0])?, resources.stream()?);
    let values = DeviceView::new(memory.address(), Layout::strided(DType::F32, [1, 1, 2, 2], [0, 0, 4, 2])?)?;
    let mut found = [-1i64; 6];
    let (indices, queue) = (resources.upload(&found)?, stream.as_stream());
    // SAFETY: the buffers and the stream are ours, and outlive the wait.
    unsafe {
        gpu.argmax(values, 3, indices.address(), queue)?;
        gpu.argmin(values, 2, indices.address() + 24, queue)?;
        assert!(matches!(gpu.argmax(values, 3, indices.address() + 4, queue), Err(Error::MisalignedIndices { .. })));
        assert!(matches!(gpu.argmax(values, 3, memory.address(), queue), Err(Error::Overlap { .. })));
    }
    stream.synchronize()?;
    indices.download(&mut found)?;
    assert_eq!(found, [0, 1, -1, 1, 0, -1]);
    Ok(())
}
