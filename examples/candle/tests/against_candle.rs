//! The operations against candle's own matrix products and softmax. With the feature `cuda` they run on the GPU too.

use candle_core::{D, DType, Device, Result, Tensor};
use heedful_candle::{Options, PagedCache, paged_decode, prefill};

const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const HEAD_DIM: usize = 64;

fn devices_and_dtypes() -> Result<Vec<(Device, DType)>> {
    let mut all = [DType::F32, DType::F16, DType::BF16].map(|dtype| (Device::Cpu, dtype)).to_vec();
    if cfg!(feature = "cuda") {
        let gpu = Device::new_cuda(0)?;
        all.extend([DType::F16, DType::BF16].map(|dtype| (gpu.clone(), dtype)));
    } else {
        eprintln!("the GPU is skipped: build with --features cuda");
    }
    Ok(all)
}

/// Uniform in −2..2. candle's generator for the CPU takes no seed.
fn noise(shape: [usize; 4], mut state: u64, dtype: DType, device: &Device) -> Result<Tensor> {
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 48) as f32 / 16384.0 - 2.0
    };
    Tensor::from_vec((0..shape.iter().product()).map(next).collect(), &shape, device)?.to_dtype(dtype)
}

fn widened(tensor: &Tensor) -> Result<Tensor> {
    tensor.contiguous()?.to_device(&Device::Cpu)?.to_dtype(DType::F64)
}

/// Attention as candle's models write it, in f64.
fn candle_attention(q: &Tensor, k: &Tensor, v: &Tensor, causal: bool) -> Result<Tensor> {
    let (q_len, kv_len) = (q.dim(1)?, k.dim(1)?);
    let by_head = |tensor: &Tensor| {
        let group_size = (HEADS / tensor.dim(2)?) as u32;
        let sources = Tensor::from_iter((0..HEADS as u32).map(|head| head / group_size), &Device::Cpu)?;
        widened(tensor)?.index_select(&sources, 2)?.transpose(1, 2)?.contiguous()
    };
    let is_hidden = |at: usize| causal && at % kv_len > at / kv_len + kv_len - q_len;
    let mask = (0..q_len * kv_len).map(|at| if is_hidden(at) { f64::NEG_INFINITY } else { 0.0 });
    let mask = Tensor::from_iter(mask, &Device::Cpu)?.reshape((q_len, kv_len))?;

    let scores = (by_head(q)?.matmul(&by_head(k)?.t()?)? / (HEAD_DIM as f64).sqrt())?.broadcast_add(&mask)?;
    let weights = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
    weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?.matmul(&by_head(v)?)?.transpose(1, 2)
}

/// Allows one rounding of each weight and one of the output, on values below 2. In f32 the sums matter more.
fn assert_close(given: &Tensor, expected: &Tensor) -> Result<()> {
    let tolerance = match given.dtype() {
        DType::BF16 => 2f64.powi(-6),
        DType::F16 => 2f64.powi(-9),
        _ => 1e-5,
    };
    assert_eq!(given.dims(), expected.dims());
    for error in (widened(given)? - expected)?.flatten_all()?.to_vec1::<f64>()? {
        assert!(error.abs() <= tolerance, "off by {error} in {:?} on {:?}", given.dtype(), given.device());
    }
    Ok(())
}

#[test]
fn prefill_agrees() -> Result<()> {
    for (device, dtype) in devices_and_dtypes()? {
        // Views, as a model makes them: q has its heads first, and k and v are halves of one projection.
        let q = noise([2, HEADS, 50, HEAD_DIM], 1, dtype, &device)?.transpose(1, 2)?;
        let kv = noise([2, 70, 2 * KV_HEADS, HEAD_DIM], 2, dtype, &device)?;
        let (k, v) = (kv.narrow(2, 0, KV_HEADS)?, kv.narrow(2, KV_HEADS, KV_HEADS)?);
        for causal in [false, true] {
            assert_close(&prefill(&q, &k, &v, Options::new().causal(causal))?, &candle_attention(&q, &k, &v, causal)?)?;
        }
    }
    Ok(())
}

/// Three sequences, of which two share their first page.
const PAGE_SIZE: usize = 16;
const PAGE_TABLE: [[u32; 3]; 3] = [[5, 0, 3], [5, 1, u32::MAX], [2, u32::MAX, u32::MAX]];
const LENGTHS: [u32; 3] = [41, 32, 3];

fn cache(dtype: DType, device: &Device) -> Result<PagedCache> {
    let [k, v] = [3, 4].map(|seed| noise([6, PAGE_SIZE, KV_HEADS, HEAD_DIM], seed, dtype, device));
    Ok(PagedCache {
        k: k?,
        v: v?,
        page_table: Tensor::new(&PAGE_TABLE, device)?,
        lengths: Tensor::new(&LENGTHS, device)?,
    })
}

#[test]
fn paged_decode_agrees() -> Result<()> {
    for (device, dtype) in devices_and_dtypes()? {
        let cache = cache(dtype, &device)?;
        for q_len in [1, 3] {
            let q = noise([LENGTHS.len(), q_len, HEADS, HEAD_DIM], 5, dtype, &device)?;
            let out = paged_decode(&q, &cache, Options::new().causal(true))?;
            for (sequence, length) in LENGTHS.map(|length| length as usize).into_iter().enumerate() {
                let pages = Tensor::new(&PAGE_TABLE[sequence][..length.div_ceil(PAGE_SIZE)], &device)?;
                let gathered =
                    |pool: &Tensor| pool.index_select(&pages, 0)?.flatten_to(1)?.narrow(0, 0, length)?.unsqueeze(0);
                let expected =
                    candle_attention(&q.narrow(0, sequence, 1)?, &gathered(&cache.k)?, &gathered(&cache.v)?, true)?;
                assert_close(&out.narrow(0, sequence, 1)?, &expected)?;
            }
        }
    }
    Ok(())
}

#[test]
fn bad_arguments_are_errors() -> Result<()> {
    let (cache, q) = (cache(DType::F32, &Device::Cpu)?, noise([3, 1, HEADS, HEAD_DIM], 5, DType::F32, &Device::Cpu)?);
    let refusal = |q: &Tensor, cache: &PagedCache| paged_decode(q, cache, Options::new()).unwrap_err().to_string();
    let too_long = PagedCache { lengths: Tensor::new(&[41u32, 33, 3], &Device::Cpu)?, ..cache.clone() };
    assert!(refusal(&q, &too_long).contains("page_table[1, 2] is in use"));
    assert!(refusal(&q.to_dtype(DType::F16)?, &cache).contains("q is f16 but k is f32"));
    assert!(refusal(&q.to_dtype(DType::F64)?, &cache).contains("unsupported dtype F64"));
    assert!(refusal(&q.squeeze(1)?, &cache).contains("unexpected rank"));
    Ok(())
}
