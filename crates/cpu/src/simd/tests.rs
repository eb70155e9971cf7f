use std::array::from_fn;

use heedful_core::{F8E4M3, F8E5M2, bf16, f16};

use super::{MAX_LANES, Simd, Stored, lanes, test_each_isa};

fn vector<S: Simd>(simd: S, lane: impl Fn(usize) -> f32) -> S::Vector {
    f32::load(simd, &from_fn::<_, MAX_LANES, _>(lane))
}

fn same(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
}

fn converts_like_the_scalar<S: Simd, T: Stored>(simd: S) {
    let all: Vec<_> = (0..=u16::MAX).collect();
    for elements in bytemuck::cast_slice::<_, T>(&all).chunks(S::LANES) {
        for (&wide, element) in lanes(&[T::load(simd, elements)]).iter().zip(elements) {
            assert!(same(wide * T::SCALE, element.to_f32()), "{} widened to {wide}", element.to_f32());
        }
    }

    // Every exponent and every tie of each type, with the numbers on either side.
    let ties = (0..1u32 << 20).map(|high| high << 12);
    let inputs: Vec<_> = ties.flat_map(|tie| [tie.wrapping_sub(1), tie, tie + 1]).map(f32::from_bits).collect();
    for inputs in inputs.chunks(S::LANES) {
        let mut narrow = [T::zeroed(); MAX_LANES];
        T::store(simd, &mut narrow, f32::load(simd, inputs));
        for (narrow, &input) in narrow.iter().zip(inputs) {
            assert!(same(narrow.to_f32(), T::from_f32(input).to_f32()), "{input} narrowed to {}", narrow.to_f32());
        }
    }
}

test_each_isa! {
    fn a_part_of_a_vector_moves_alone<S>(simd) {
        let bytes: Vec<u8> = (1..=64).collect();
        for count in 0..size_of::<S::Vector>() {
            let read = simd.read_first(&bytes[..count]);
            let (first, rest) = bytemuck::bytes_of(&read).split_at(count);
            assert!(first == &bytes[..count] && rest.iter().all(|&byte| byte == 0), "{count} bytes");

            let mut written = [0; 64];
            simd.write_first(&mut written[..count], super::read(&bytes));
            assert!(written[..count] == bytes[..count] && written[count..].iter().all(|&byte| byte == 0), "{count} bytes");
        }
    }

    fn f16_converts_exactly<S>(simd) {
        converts_like_the_scalar::<S, f16>(simd);
    }

    fn bf16_converts_exactly<S>(simd) {
        converts_like_the_scalar::<S, bf16>(simd);
    }

    fn fp8_converts_exactly<S>(simd) {
        converts_like_the_scalar::<S, F8E4M3>(simd);
        converts_like_the_scalar::<S, F8E5M2>(simd);
    }

    fn e4m3_loads_alike_by_way_of_f16<S>(simd) {
        let all: [F8E4M3; 256] = from_fn(|byte| bytemuck::cast(byte as u8));
        for elements in all.chunks(2 * S::LANES) {
            let mut halves = [f16::ZERO; 2 * MAX_LANES];
            simd.e4m3_to_f16(elements, &mut halves);
            assert!(elements.iter().zip(halves).all(|(it, half)| same(it.to_f32(), half.to_f32() * F8E4M3::SCALE)));
        }
    }

    fn a_pair_is_rounded_with_ties_away_from_zero<S>(simd) {
        let (step, low) = (bf16::EPSILON.to_f32(), |lane| 1.0 + bf16::EPSILON.to_f32() * (lane as f32 + 0.49));
        let pairs = [simd.pair(vector(simd, low), vector(simd, |lane| -1.0 - step * (lane as f32 + 0.5)))];
        for (lane, pair) in lanes(&pairs).iter().enumerate() {
            let halves = [0, 16].map(|shift| bf16::from_bits((pair.to_bits() >> shift) as u16).to_f32());
            assert_eq!(halves, [1.0 + step * lane as f32, -1.0 - step * (lane + 1) as f32]);
        }
    }

    fn bytes_convert_exactly<S>(simd) {
        for bytes in from_fn::<_, 256, _>(|byte| byte as u8).chunks(S::LANES) {
            assert_eq!(lanes(&[simd.load_bytes(bytes)]), lanes(&[vector(simd, |lane| f32::from(bytes[0]) + lane as f32)]));
        }
    }

    fn a_square_is_transposed<S>(simd) {
        let mut square = from_fn(|row| vector(simd, |lane| (100 * row + lane) as f32));
        simd.transpose(&mut square);
        for row in 0..S::LANES {
            assert_eq!(lanes(&square[row..=row]), lanes(&[vector(simd, |lane| (100 * lane + row) as f32)]));
        }
    }

    fn each_vector_is_summed_over_all_lanes<S>(simd) {
        let vectors = from_fn(|index| vector(simd, |lane| ((index + 1) << lane) as f32));
        assert_eq!(simd.sum_each(vectors), from_fn(|index| ((index + 1) * ((1 << S::LANES) - 1)) as f32));
    }

    fn if_less_is_strict<S>(simd) {
        let chosen = simd.if_less(vector(simd, |lane| lane as f32), simd.splat(2.0), simd.splat(1.0), simd.splat(f32::NAN));
        let chosen = [chosen];
        let (below, rest) = lanes(&chosen).split_at(2);
        assert!(below == [1.0; 2] && rest.iter().all(|lane| lane.is_nan()));
    }
}
