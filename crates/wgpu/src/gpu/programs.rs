//! Compiling each kernel once, when it is first needed.

use std::collections::HashMap;
use std::iter;
use std::sync::{Arc, Mutex, PoisonError};

use heedful_core::Result;
use wgpu::BufferBindingType;

use crate::{Gpu, Kernel, Shader};

/// Each kernel has a lock, so that compiling one holds up only the calls that need it.
pub(super) type Programs = Mutex<HashMap<Kernel, Arc<Slot>>>;

type Slot = Mutex<Option<Arc<Program>>>;

/// A compiled kernel.
#[derive(Debug)]
pub(crate) struct Program {
    pub shader: Shader,
    pub bindings: wgpu::BindGroupLayout,
    pub pipeline: wgpu::ComputePipeline,
}

impl Gpu {
    pub(crate) fn program(&self, kernel: Kernel) -> Result<Arc<Program>> {
        let slot = self.0.programs.lock().unwrap_or_else(PoisonError::into_inner).entry(kernel).or_default().clone();
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        match &*slot {
            Some(program) => Ok(program.clone()),
            None => Ok(slot.insert(Arc::new(self.compile(kernel)?)).clone()),
        }
    }

    fn compile(&self, kernel: Kernel) -> Result<Program> {
        let (shader, name) = (kernel.shader(), kernel.to_string());
        let (needed, allowed) = (shader.tensors.len(), self.limits().max_storage_buffers_per_shader_stage as usize);
        if needed > allowed {
            let binds =
                format!("the kernel {name} binds {needed} buffers of {allowed} ({})", shader.tensors.join(", "));
            let remedy =
                "request a higher max_storage_buffers_per_shader_stage, or join a function's tensors into fewer";
            return Err(self.unsupported(format!("{binds}; {remedy}")));
        }
        let kinds = iter::once(BufferBindingType::Uniform)
            .chain(iter::repeat_n(BufferBindingType::Storage { read_only: false }, needed));
        let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        };
        let (label, entries) = (Some(name.as_str()), (0..).zip(kinds).map(entry).collect::<Vec<_>>());

        self.checked(|device| {
            let bindings =
                device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
            let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&bindings)],
                immediate_size: 0,
            });
            let source =
                wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl((&shader.source).into()) };
            // SAFETY: every loop ends, no divisor is zero, and every index follows from a validated layout or is clamped.
            // wgpu's own checks would clamp each load of the inner loops.
            let module = unsafe { device.create_shader_module_trusted(source, wgpu::ShaderRuntimeChecks::unchecked()) };
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&layout),
                module: &module,
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            });
            Program { shader, bindings, pipeline }
        })
    }
}
