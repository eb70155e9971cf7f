//! Writing a call's inputs. What belongs to no sequence is left as poison: unused slots and pages, unclaimed rows, and
//! their bias.

use heedful::Record;
use itertools::{Itertools, iproduct};

use super::data::hash;
use super::records::least_power_of_two;
use super::{Case, Role, Slopes, TestCall, noise};

impl TestCall {
    pub(super) fn with_inputs(mut self) -> Self {
        let (case @ Case { scores, seed, .. }, dtype) = (self.case, self.case.out_dtype());
        for region in self.job.tensors.0.values().filter(|region| region.layout.dtype().fp8().is_some()) {
            self.job.memory.poison_bytes(region, case.poison);
        }
        for (role, scale) in Role::SCALES.into_iter().filter_map(|role| case.scale(role)) {
            self = self.fill(role, |[.., sequence, head]| scale.value(seed, role, [sequence, head]));
        }
        // v goes before k, so that where it lies within k, the keys decide the values.
        for role in [Role::DOut, Role::DLse, Role::V, Role::K, Role::Q].into_iter().chain(Role::EXTRAS) {
            let Some(region) = self.job.tensors.get(role) else { continue };
            let integers = match role {
                Role::Seed => scores.seed.map(|seed| vec![seed as i32, (seed >> 32) as i32]),
                _ => self.geometry.table(role).map(|(_, entries)| entries),
            };
            self = match (role, integers) {
                (_, Some(entries)) => {
                    self.job.memory.fill_integers(&region, &entries);
                    self
                }
                (Role::Bias, _) => self.fill(role, |index| scores.bias.unwrap().value(dtype, seed, index)),
                (Role::Mask, _) => self.fill(role, |index| scores.mask.unwrap().value(seed, index)),
                (Role::AlibiSlopes, _) => self.fill(role, |index| Slopes::value(seed, index)),
                (Role::Sinks, _) => self.fill(role, |index| scores.sinks.unwrap() + noise(seed, role, index)),
                _ => self.fill(role, |index| case.data.value(&case, role, index)),
            };
        }
        self.with_tensors_of_functions().with_lists()
    }

    /// Replaces an input with `value` of each index. Wherever the tokens of q, k, v, `dout` and `dlse` lie, their index
    /// is `[sequence, position in it, head, channel]`. That of any other tensor is its own.
    ///
    /// The elements of an FP8 tensor are first divided by the scale that the case gives it, unless that is 0.
    pub(crate) fn fill(mut self, role: Role, value: impl Fn([usize; 4]) -> f32) -> Self {
        let (region, memory, geometry) = (self.job.tensors[role], &mut self.job.memory, &self.geometry);
        let (shape, heads) = (region.layout.shape(), self.case.kv_heads * self.case.group);
        // Backwards, so that shared pages hold the first sequence's keys.
        let spans = geometry.spans.iter().enumerate().rev();
        match role {
            Role::Bias | Role::Mask => {
                for (_, span) in spans {
                    let ranges = [span.batch..span.batch + 1, 0..heads, span.rows.clone(), span.slots.clone()];
                    let along = |axis: usize| if shape[axis] == 1 { 0..1 } else { ranges[axis].clone() };
                    for (batch, head, query) in iproduct!(along(0), along(1), along(2)) {
                        memory.fill_row(&region, [batch, head, query], along(3), |slot| {
                            value([batch, head, query, slot])
                        });
                    }
                }
            }
            Role::DLse => {
                for ((sequence, span), head) in iproduct!(spans, 0..heads) {
                    let first = (span.batch * heads + head) * geometry.rows[1] + span.rows.start;
                    memory.fill_row(&region, [0; 3], first..first + span.rows.len(), |row| {
                        value([sequence, row - first, head, 0])
                    });
                }
            }
            Role::K | Role::V if self.case.record.is_some() => {
                let Case { record, head_dim, seed, .. } = self.case;
                for (sequence, key) in spans.flat_map(|(nth, span)| iproduct!([nth], 0..span.slots.len())) {
                    let Some(place) = geometry.locate(role, sequence, key) else { continue };
                    let channels = (0..head_dim).map(|c| value([sequence, key, 0, c])).collect_vec();
                    // Neighbouring scales differ, and V3.2's are any f32.
                    memory.fill_record(&region, place, &channels, |group, largest| {
                        let least = if record == Some(Record::V4) {
                            least_power_of_two(largest)
                        } else {
                            largest.max(1e-4) / 448.0
                        };
                        least * (1 << (hash(seed, Role::KScale, [0, key, 0, group]) % 4)) as f32
                    });
                }
            }
            _ if role.holds_tokens() => {
                let (seed, scale) = (self.case.seed, self.case.scale(role));
                let group = if role == Role::Q { self.case.group } else { 1 };
                for (sequence, _) in spans {
                    for (position, head) in iproduct!(0..geometry.length(role, sequence), 0..shape[2]) {
                        let Some([batch, row]) = geometry.locate(role, sequence, position) else { continue };
                        let scale = scale.map(|(role, scale)| scale.value(seed, role, [sequence, head / group]));
                        let scale = scale.filter(|&scale| scale != 0.0).unwrap_or(1.0);
                        memory.fill_row(&region, [batch, row, head], 0..shape[3], |c| {
                            value([sequence, position, head, c]) / scale
                        });
                    }
                }
            }
            _ => memory.fill(&region, value),
        }
        self
    }

    /// Makes all of one sequence's tokens NaN.
    pub(crate) fn spoil(self, role: Role, spoilt: usize) -> Self {
        let case = self.case;
        self.fill(role, |index| if index[0] == spoilt { f32::NAN } else { case.data.value(&case, role, index) })
    }

    /// Replaces one element of q, k, v or `dout`, indexed as in [`fill`](Self::fill).
    pub(crate) fn set(mut self, role: Role, [sequence, position, head, channel]: [usize; 4], value: f32) -> Self {
        let [batch, row] = self.geometry.locate(role, sequence, position).expect("no query sees that key's page");
        self.job.memory.fill_row(&self.job.tensors[role], [batch, row, head], channel..channel + 1, |_| value);
        self
    }
}
