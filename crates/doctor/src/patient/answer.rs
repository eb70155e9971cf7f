//! From what the kernel returned to the results of the call.

use super::packing::Rows;
use super::{GRADIENTS, Patient, Response, latent};
use crate::memory::Tie;
use crate::{Answer, AttentionCall, Failure, Feature, Order, Output, Request, Strided, Tensor};

impl Patient<'_> {
    pub(super) fn response(
        &mut self,
        call: &AttentionCall,
        request: &Request,
        mut answer: Answer,
    ) -> Result<Response, Failure> {
        let (shape, order) = (call.shape(), self.order_of(call));
        let (queries, keys) = (Rows::of_queries(call), self.key_rows(call));
        let (out, transposed) = result(&mut answer, "out", shape.out(), order, queries.as_ref())?;
        let lse = self.lse(call, &mut answer, queries.as_ref());
        let mut gradients = None;
        if call.dout.is_some() {
            if call.memory.tie == Some(Tie::Headless) {
                // Its one head may go anywhere.
                answer.shapes.remove("dk");
            }
            let mut gradient = |input: usize, shape, rows: &Option<Rows>| {
                result(&mut answer, GRADIENTS[input], shape, order, rows.as_ref()).map(|found| found.0)
            };
            let (dq, dk) = (gradient(0, shape.q(), &queries)?, gradient(1, shape.k(), &keys)?);
            let is_one = call.memory.tie.is_some_and(Tie::is_one);
            gradients =
                Some([dq, dk, if is_one { Tensor::filled(shape.v(), 0.0) } else { gradient(2, shape.v(), &keys)? }]);
        }
        let mut output = Output { out, lse, gradients };
        complete(call, queries.as_ref(), &mut output);
        let trespass = answer.changed.map(|(buffer, element)| trespass(request, &buffer, element));
        let dterm = answer.results.remove("dterm");
        Ok(Response { output, dterm, trespass, overwrote: answer.overwrote, transposed })
    }

    /// Kernels differ in whether the heads or the queries come first, and no contract is at stake in that.
    fn lse(&mut self, call: &AttentionCall, answer: &mut Answer, queries: Option<&Rows>) -> Option<Tensor> {
        let shape = call.shape();
        let (batch, rows) = queries.map_or((shape.batch, shape.q_len), |queries| (1, queries.total()));
        if let Some(&[.., first, last]) = answer.shapes.get("lse").map(Vec::as_slice)
            && rows != shape.heads
        {
            self.has_heads_last = [first, last] == [rows, shape.heads];
        }
        let values = answer.results.remove("lse")?;
        let by_query = match self.has_heads_last {
            true => Tensor::new([batch, rows, shape.heads, 1], values)?,
            false => Tensor::new([batch, shape.heads, rows, 1], values)?.transposed(),
        };
        let whole = [shape.batch, shape.q_len, shape.heads, 1];
        let mut lse = queries.map_or_else(|| by_query.transposed(), |rows| rows.unpack(&by_query, whole).transposed());
        if self.has_base_two_lse {
            lse.update(|_, lse| lse * std::f32::consts::LN_2);
        }
        if let Some(sinks) = call.sinks.as_ref().filter(|_| self.takes(Feature::LseWithoutSinks)) {
            lse.update(|[_, head, ..], lse| match lse {
                f32::INFINITY => sinks[head],
                _ => heedful_core::dense::softmax(&mut [lse.into(), sinks[head].into()]) as f32,
            });
        }
        Some(lse)
    }
}

/// One result, and whether it came in the other axis order.
fn result(
    answer: &mut Answer,
    name: &str,
    shape: [usize; 4],
    order: Order,
    packed: Option<&Rows>,
) -> Result<(Tensor, bool), Failure> {
    let values = answer.results.remove(name).ok_or_else(|| Failure::Failed(format!("it gave no {name}")))?;
    let blhd = packed.map_or(shape, |rows| [1, rows.total(), shape[2], shape[3]]);
    let bhld = [blhd[0], blhd[2], blhd[1], blhd[3]];
    let [right, other] = if order == Order::Blhd { [blhd, bhld] } else { [bhld, blhd] };
    let first = usize::from(packed.is_some());
    let due = &right[first..];
    let given = answer.shapes.get(name).map_or(due, Vec::as_slice);
    let misshapen = Failure::Failed(match answer.shapes.contains_key(name) {
        true => format!("its {name} has shape {given:?}, not {due:?}"),
        false => format!("its {name} has {} elements, where shape {due:?} is due", values.len()),
    });
    let found = [right, other].into_iter().find(|candidate| &candidate[first..] == given);
    let tensor = found.and_then(|found| Tensor::new(found, values)).ok_or(misshapen)?;
    let transposed = given != due;
    let tensor = if (order == Order::Bhld) != transposed { tensor.transposed() } else { tensor };
    Ok((if let Some(rows) = packed { rows.unpack(&tensor, shape) } else { tensor }, transposed))
}

/// Takes from the reference whatever the call's form kept the kernel from computing.
fn complete(call: &AttentionCall, queries: Option<&Rows>, output: &mut Output) {
    let shape = call.shape();
    if let Some(queries) = queries.filter(|queries| queries.total() < shape.batch * shape.q_len) {
        // Gradients are sums over the queries, so those of the absent ones are added.
        let mut absent = call.clone();
        absent
            .dout
            .iter_mut()
            .for_each(|it| it.update(|at, value| if queries.has(at[0], at[1]) { 0.0 } else { value }));
        let exact = crate::reference(&absent);
        output.out.update(|at, value| if queries.has(at[0], at[1]) { value } else { exact.out[at] });
        for (lse, exact) in output.lse.iter_mut().zip(&exact.lse) {
            lse.update(|at, value| if queries.has(at[0], at[2]) { value } else { exact[at] });
        }
        for (gradient, exact) in output.gradients.iter_mut().flatten().zip(exact.gradients.iter().flatten()) {
            gradient.update(|at, value| value + exact[at]);
        }
    }
    let displaced = call.memory.tie.map(|_| latent::displaced(call)).unwrap_or_default();
    if !displaced.is_empty() {
        let exact = crate::reference(call).out;
        output.out.update(|at, value| if displaced.contains(&at[3]) { exact[at] } else { value });
    }
    // One tensor has the sum of both gradients, so any error shows in dK.
    if let Some([_, dk, dv]) = output.gradients.as_mut().filter(|_| call.memory.tie.is_some_and(Tie::is_one)) {
        [.., *dv] = crate::reference(call).gradients.expect("the call has a dout");
        dk.update(|at, value| if at[3] < shape.v_head_dim { value - dv[at] } else { value });
    }
}

fn trespass(request: &Request, buffer: &str, element: usize) -> String {
    let Some(Strided { shape, strides, offset, .. }) = request.tensors.get(buffer) else {
        return "writes outside the output that it was given".into();
    };
    let last = offset + shape.iter().zip(strides).map(|(size, stride)| size.saturating_sub(1) * stride).sum::<usize>();
    match element {
        _ if element < *offset => format!("writes {} elements before the start of {buffer}", offset - element),
        _ if element > last => format!("writes past the end of {buffer}, from {} elements on", element - last - 1),
        _ if request.tensors.contains_key("k_new") => {
            format!("leaves {buffer} other than the new keys make it, from element {} on", element - offset)
        }
        _ => format!("changes its input {buffer}, from element {} on", element - offset),
    }
}
