//! Attention on tensors that another library, here `cudarc`, keeps on the GPU, in that library's stream.
//!
//! `cargo run --release -p heedful --example device_pointers`

use std::error::Error;

use cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut};
use heedful::check::check;
use heedful::cuda::{DeviceView, Gpu, Stream};
use heedful::{Attention, DType, Layout, Options, Progress, View, bf16};

fn main() -> Result<(), Box<dyn Error>> {
    let gpu = match Gpu::open(0) {
        Ok(gpu) => gpu,
        Err(error) => {
            println!("skipped: {error}");
            return Ok(());
        }
    };
    let (shape, options) = ([2, 512, 4, 128], Options::new().causal(true));
    let layout = Layout::contiguous(DType::BF16, shape)?;
    let host: Vec<_> = (0..layout.len()).map(|index| bf16::from_f32((index as f32 * 0.37).sin())).collect();

    let stream = CudaContext::new(0)?.new_stream()?;
    let input = stream.clone_htod(bytemuck::cast_slice::<_, u16>(&host))?;
    let mut output = stream.alloc_zeros::<u16>(layout.len())?;
    {
        let ((input, _reading), (output, _writing)) = (input.device_ptr(&stream), output.device_ptr_mut(&stream));
        // Inputs may share memory: this is attention of one tensor with itself.
        let x = DeviceView::new(input, layout)?;
        let (attention, out) = (Attention::new(x, x, x, options)?, DeviceView::new(output, layout)?);
        // SAFETY: both buffers are in the GPU's primary context, and are used and freed only in this stream's order.
        unsafe { gpu.forward(&attention, out, None, Stream::from_raw(stream.cu_stream().cast())) }?;
    }
    let result = stream.clone_dtoh(&output)?;
    stream.synchronize()?;

    let (x, result) = (View::new(&host, shape)?, View::new(bytemuck::cast_slice::<_, bf16>(&result), shape)?);
    let report = check(&Attention::new(x, x, x, options)?, result, None, Progress::NONE)?;
    println!("{gpu}\n{report}");
    if report.passed() { Ok(()) } else { Err("the result is wrong".into()) }
}
