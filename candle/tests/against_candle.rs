//! Both passes of every function, against candle's own products, softmax and autograd in f64. With the feature `cuda`
//! they run on the GPU too.

use std::ops::Range;

use candle_core::{D, DType, Device, Result, Tensor, Var};
use heedful_candle::*;

const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const HEAD_DIM: usize = 64;
const SCALE: f32 = 0.11;
const SLOPES: [f32; HEADS] = [0.5, 0.1, 0.02, 0.0];

fn devices_and_dtypes() -> Result<Vec<(Device, DType)>> {
    let mut devices = vec![Device::Cpu];
    if cfg!(feature = "cuda") {
        devices.push(Device::new_cuda(0)?);
    } else {
        eprintln!("the GPU is skipped: build with --features cuda");
    }
    let dtypes = [DType::F32, DType::F16, DType::BF16];
    Ok(devices.into_iter().flat_map(|device| dtypes.map(|dtype| (device.clone(), dtype))).collect())
}

/// Uniform in −2..2, in steps that every dtype holds. candle's generator for the CPU takes no seed.
fn noise(shape: &[usize], mut state: u64) -> Result<Tensor> {
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as f64 / 64.0 - 2.0
    };
    Tensor::from_vec((0..shape.iter().product()).map(next).collect(), shape, &Device::Cpu)
}

#[derive(Clone, Default)]
struct Formula {
    window: [Option<usize>; 2],
    alibi: bool,
    softcap: Option<f64>,
    ranges: Vec<Range<usize>>,
}

impl Formula {
    fn window(left: impl Into<Option<usize>>, right: impl Into<Option<usize>>) -> Self {
        Self { window: [left.into(), right.into()], ..Self::default() }
    }

    fn alibi(self) -> Self {
        Self { alibi: true, ..self }
    }

    fn softcap(self, softcap: f64) -> Self {
        Self { softcap: Some(softcap), ..self }
    }

    /// Of one sequence, `[length, heads, head_dim]`, as candle's models write it.
    fn apply(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let (q_len, kv_len, [left, right]) = (q.dim(0)?, k.dim(0)?, self.window.map(|side| side.unwrap_or(1 << 20)));
        let by_head = |tensor: &Tensor| {
            let group_size = (HEADS / tensor.dim(1)?) as u32;
            let sources = Tensor::from_iter((0..HEADS as u32).map(|head| head / group_size), &Device::Cpu)?;
            tensor.contiguous()?.index_select(&sources, 1)?.transpose(0, 1)?.contiguous()
        };
        let term = |at: usize| {
            let (head, position, key) = (at / kv_len / q_len, at / kv_len % q_len + kv_len - q_len, at % kv_len);
            let is_seen = position <= key + left && key <= position + right
                || self.ranges.iter().any(|range| range.contains(&position) && range.contains(&key));
            let slope = if self.alibi { f64::from(SLOPES[head]) } else { 0.0 };
            if is_seen { -slope * position.abs_diff(key) as f64 } else { f64::NEG_INFINITY }
        };
        let terms = Tensor::from_iter((0..HEADS * q_len * kv_len).map(term), &Device::Cpu)?;

        let mut scores = (by_head(q)?.matmul(&by_head(k)?.t()?)? * f64::from(SCALE))?;
        if let Some(cap) = self.softcap {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        let weights = (scores + terms.reshape((HEADS, q_len, kv_len))?)?.exp()?;
        weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?.matmul(&by_head(v)?)?.transpose(0, 1)
    }
}

type Function<'a> = &'a dyn Fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

/// The output and the three gradients, in f64 on the CPU.
fn both_passes(function: Function, shapes: [&[usize]; 3], device: &Device, dtype: DType) -> Result<Vec<Tensor>> {
    let input = |shape: &[usize], seed| noise(shape, seed)?.to_dtype(dtype)?.to_device(device);
    let leaves = (0..3).map(|nth| Var::from_tensor(&input(shapes[nth], nth as u64)?)).collect::<Result<Vec<_>>>()?;
    let out = function(&leaves[0], &leaves[1], &leaves[2])?;
    let gradients = (&out * input(out.dims(), 3)?)?.backward()?;
    let all = [&out].into_iter().chain(leaves.iter().map(|leaf| gradients.get(leaf).expect("it has a gradient")));
    all.map(|tensor| tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)).collect()
}

/// Allows two roundings of the largest element, and of 2 for the weights. In f32 the sums matter more.
fn assert_agree(given: Function, expected: Function, shapes: [&[usize]; 3]) -> Result<()> {
    let expected = both_passes(expected, shapes, &Device::Cpu, DType::F64)?;
    for (device, dtype) in devices_and_dtypes()? {
        let rounding = match dtype {
            DType::BF16 => 2f64.powi(-7),
            DType::F16 => 2f64.powi(-10),
            _ => 5e-6,
        };
        let given = both_passes(given, shapes, &device, dtype)?;
        for ((name, given), expected) in ["out", "dq", "dk", "dv"].into_iter().zip(given).zip(&expected) {
            assert_eq!(given.dims(), expected.dims());
            let tolerance = rounding * expected.abs()?.max_all()?.to_scalar::<f64>()?.max(2.0);
            for error in (given - expected)?.flatten_all()?.to_vec1::<f64>()? {
                assert!(error.abs() <= tolerance, "{name} is off by {error} in {dtype:?} on {device:?}");
            }
        }
    }
    Ok(())
}

fn slopes(q: &Tensor) -> Result<Tensor> {
    Tensor::new(&SLOPES, q.device())
}

#[test]
fn batches_agree() -> Result<()> {
    let operation = |q: &Tensor| {
        let (window_size_left, window_size_right, softcap) = (Some(9), Some(3), Some(2.0));
        let alibi_slopes = Some(slopes(q)?);
        Result::Ok(FlashAttn { softmax_scale: SCALE, alibi_slopes, window_size_left, window_size_right, softcap })
    };
    let cases: [(Function, _); 8] = [
        (&|q, k, v| flash_attn(q, k, v, SCALE, false), Formula::default()),
        (&|q, k, v| flash_attn(q, k, v, SCALE, true), Formula::window(None, 0)),
        (&|q, k, v| flash_attn_windowed(q, k, v, SCALE, Some(9), Some(3)), Formula::window(9, 3)),
        (&|q, k, v| flash_attn_alibi(q, k, v, &slopes(q)?, SCALE, true), Formula::window(None, 0).alibi()),
        (
            &|q, k, v| flash_attn_alibi_windowed(q, k, v, &slopes(q)?, SCALE, Some(9), None),
            Formula::window(9, None).alibi(),
        ),
        (
            &|q, k, v| flash_attn_alibi_windowed_softcap(q, k, v, None, SCALE, None, Some(3), 2.0),
            Formula::window(None, 3).softcap(2.0),
        ),
        (&|q, k, v| q.apply_op3(k, v, operation(q)?), Formula::window(9, 3).alibi().softcap(2.0)),
        (
            &|q, k, v| {
                let is_seen = Tensor::tril2(40, DType::U8, &Device::Cpu)?.narrow(0, 15, 25)?.to_device(q.device())?;
                attention(q, k, v, Options::new().scale(f64::from(SCALE)), Extras::new().mask(&is_seen))
            },
            Formula::window(None, 0),
        ),
    ];
    // Views, as a model makes them: q has its heads first, and k is half of a projection.
    let viewed = |function: Function, q: &Tensor, k: &Tensor, v: &Tensor| {
        function(&q.transpose(1, 2)?, &k.narrow(2, KV_HEADS, KV_HEADS)?, v)
    };
    for (function, formula) in cases {
        let expected: Function = &|q, k, v| {
            let each = (0..2).map(|entry| formula.apply(&q.get(entry)?, &k.get(entry)?, &v.get(entry)?));
            Tensor::stack(&each.collect::<Result<Vec<_>>>()?, 0)
        };
        let shapes: [&[_]; 3] =
            [&[2, HEADS, 25, HEAD_DIM], &[2, 40, 2 * KV_HEADS, HEAD_DIM], &[2, 40, KV_HEADS, HEAD_DIM]];
        assert_agree(&|q, k, v| viewed(function, q, k, v), &|q, k, v| viewed(expected, q, k, v), shapes)?;
    }
    Ok(())
}

const Q_STARTS: [u32; 4] = [0, 30, 31, 34];
const K_STARTS: [u32; 4] = [0, 41, 73, 76];
const Q_SHAPE: &[usize] = &[34, HEADS, HEAD_DIM];

fn starts(q: &Tensor) -> Result<[Tensor; 2]> {
    Ok([Tensor::new(&Q_STARTS, q.device())?, Tensor::new(&K_STARTS, q.device())?])
}

fn of_sequence(packed: &Tensor, starts: [u32; 4], nth: usize) -> Result<Tensor> {
    packed.narrow(0, starts[nth] as usize, (starts[nth + 1] - starts[nth]) as usize)
}

fn each_sequence(function: impl Fn(usize) -> Result<Tensor>) -> Result<Tensor> {
    Tensor::cat(&(0..3).map(function).collect::<Result<Vec<_>>>()?, 0)
}

#[test]
fn packed_sequences_agree() -> Result<()> {
    type Packed<'a> = &'a dyn Fn([&Tensor; 6]) -> Result<Tensor>;
    let cases: [(Packed, _); 5] = [
        (
            &|[q, k, v, _, at_q, at_k]| flash_attn_varlen(q, k, v, at_q, at_k, 30, 41, SCALE, true),
            Formula::window(None, 0),
        ),
        (
            &|[q, k, v, _, at_q, at_k]| {
                flash_attn_varlen_windowed(q, k, v, at_q, at_k, 30, 41, SCALE, Some(9), Some(3))
            },
            Formula::window(9, 3),
        ),
        (
            &|[q, k, v, slopes, at_q, at_k]| flash_attn_varlen_alibi(q, k, v, slopes, at_q, at_k, 30, 41, SCALE, false),
            Formula::default().alibi(),
        ),
        (
            &|[q, k, v, slopes, at_q, at_k]| {
                flash_attn_varlen_alibi_windowed(q, k, v, slopes, at_q, at_k, 30, 41, SCALE, Some(3), Some(9))
            },
            Formula::window(3, 9).alibi(),
        ),
        (
            &|[q, k, v, slopes, at_q, at_k]| {
                flash_attn_varlen_alibi_windowed_softcap(
                    q,
                    k,
                    v,
                    Some(slopes),
                    at_q,
                    at_k,
                    30,
                    41,
                    SCALE,
                    Some(9),
                    Some(0),
                    2.0,
                )
            },
            Formula::window(9, 0).alibi().softcap(2.0),
        ),
    ];
    for (function, formula) in cases {
        let given: Function = &|q, k, v| {
            let [at_q, at_k] = &starts(q)?;
            function([q, k, v, &slopes(q)?, at_q, at_k])
        };
        let expected: Function = &|q, k, v| {
            each_sequence(|nth| {
                formula.apply(
                    &of_sequence(q, Q_STARTS, nth)?,
                    &of_sequence(k, K_STARTS, nth)?,
                    &of_sequence(v, K_STARTS, nth)?,
                )
            })
        };
        assert_agree(given, expected, [Q_SHAPE, &[76, KV_HEADS, HEAD_DIM], &[76, KV_HEADS, HEAD_DIM]])?;
    }
    Ok(())
}

/// Two of the sequences share their first page.
const PAGE_SIZE: usize = 16;
const PAGE_TABLE: [[u32; 3]; 3] = [[5, 0, 3], [5, 1, u32::MAX], [2, u32::MAX, u32::MAX]];
const POOL_SHAPE: &[usize] = &[6, PAGE_SIZE, KV_HEADS, HEAD_DIM];
const RANGES: [[[i32; 2]; 3]; 3] = [[[2, 20], [25, 38], [0, 0]], [[0, 0], [0, 0], [10, 32]], [[1, 3], [0, 0], [0, 0]]];

fn paged([q, k, v]: [&Tensor; 3], table: &Tensor, ranges: Option<&Tensor>, page_size: usize) -> Result<Tensor> {
    let ([at_q, at_k], left, right) = (&starts(q)?, Some(7), Some(0));
    flash_attn_varlen_paged_windowed(
        q,
        k,
        v,
        at_q,
        at_k,
        table,
        ranges,
        30,
        41,
        SCALE,
        left,
        right,
        page_size,
        Some(2.0),
    )
}

#[test]
fn paged_caches_agree() -> Result<()> {
    // None, a few, and as many as there may be.
    for count in [0, 3, 64] {
        let ranges = RANGES.map(|own| own.into_iter().chain([[0, 0]; 64]).take(count).collect::<Vec<_>>());
        let given: Function = &|q, k, v| {
            let ranges = Tensor::from_vec(ranges.concat().concat(), (3, count, 2), q.device())?;
            paged([q, k, v], &Tensor::new(&PAGE_TABLE, q.device())?, (count > 0).then_some(&ranges), PAGE_SIZE)
        };
        let expected: Function = &|q, k, v| {
            each_sequence(|nth| {
                let length = (K_STARTS[nth + 1] - K_STARTS[nth]) as usize;
                let pages = Tensor::new(&PAGE_TABLE[nth][..length.div_ceil(PAGE_SIZE)], &Device::Cpu)?;
                let gathered = |pool: &Tensor| pool.index_select(&pages, 0)?.flatten_to(1)?.narrow(0, 0, length);
                let ranges = ranges[nth].iter().map(|&[start, end]| start as usize..end as usize).collect();
                let formula = Formula { ranges, ..Formula::window(7, 0).softcap(2.0) };
                formula.apply(&of_sequence(q, Q_STARTS, nth)?, &gathered(k)?, &gathered(v)?)
            })
        };
        assert_agree(given, expected, [Q_SHAPE, POOL_SHAPE, POOL_SHAPE])?;
    }
    Ok(())
}

#[test]
fn bad_arguments_are_errors() -> Result<()> {
    let refuses = |result: Result<Tensor>, words: &str| {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    };
    let (q, pool) = (&noise(Q_SHAPE, 0)?.to_dtype(DType::F32)?, &noise(POOL_SHAPE, 1)?.to_dtype(DType::F32)?);
    let (table, outside) = (&Tensor::new(&PAGE_TABLE, &Device::Cpu)?, &Tensor::new(&[[6u32; 3]; 3], &Device::Cpu)?);
    refuses(paged([q, pool, pool], outside, None, PAGE_SIZE), "is in use");
    refuses(paged([q, pool, pool], table, None, 32), "page_block_size is 32");
    refuses(paged([q, pool, pool], table, Some(table), PAGE_SIZE), "mm_prefix_ranges has the shape [3, 3]");
    refuses(paged([&q.to_dtype(DType::F16)?, pool, pool], table, None, PAGE_SIZE), "q is f16 but k is f32");
    refuses(paged([&q.to_dtype(DType::F64)?, pool, pool], table, None, PAGE_SIZE), "unsupported dtype F64");
    refuses(flash_attn(q, pool, pool, SCALE, true), "give [batch, length, heads, head_dim]");

    let (pool, learned) = (Var::from_tensor(pool)?, Var::new(&SLOPES[..KV_HEADS], &Device::Cpu)?);
    let out = flash_attn_alibi(&pool, &pool, &pool, &learned, SCALE, true)?;
    refuses(out.backward().map(|_| out), "alibi_slopes depends on a variable");
    Ok(())
}
