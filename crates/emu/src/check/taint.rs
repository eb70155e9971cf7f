//! What is known of a value beside its bits: whether it came from something that was never written.

use crate::explain::{ByteTags, LaneTags};
use crate::machine::{LANES, Mask, lanes_of};

/// The condition of one byte: written, unwritten, or tainted from an origin that the cluster remembers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct State(u8);

impl State {
    /// Never written, and not yet read by anything that could be named as its origin.
    pub(crate) const UNWRITTEN: Self = Self(0);
    pub(crate) const WRITTEN: Self = Self(2);
    /// How many origins can be told apart.
    pub(crate) const ORIGINS: usize = 126;

    pub(crate) fn copied_from(origin: usize) -> Self {
        Self(2 * origin as u8 + 4)
    }

    pub(crate) fn origin(self) -> Option<usize> {
        (self.0 as usize / 2).checked_sub(2)
    }

    /// What is computed from such a byte, and no mere copy of it.
    pub(crate) fn derived(self) -> Self {
        Self(self.0 | 1)
    }

    pub(crate) fn is_derived(self) -> bool {
        self.0 & 1 == 1
    }

    pub(crate) fn all_written(states: &[Self]) -> bool {
        states.iter().fold(0, |differences, state| differences | state.0 ^ Self::WRITTEN.0) == 0
    }
}

/// The bytes of a register that are tainted.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Taint {
    pub lanes: Mask,
    /// A bit for each byte; meaningful only in `lanes`.
    bytes: [u8; LANES],
    /// One stands for all, and is derived if any is.
    pub state: State,
}

impl Taint {
    pub(crate) const UNWRITTEN: Self = Self { lanes: Mask::MAX, bytes: [u8::MAX; LANES], state: State::UNWRITTEN };

    pub(crate) fn bytes(&self, lane: usize) -> u8 {
        if self.lanes >> lane & 1 == 1 { self.bytes[lane] } else { 0 }
    }

    pub(crate) fn add(&mut self, lane: usize, bytes: u8, state: State) {
        if bytes != 0 {
            let rank = |state: State| (state.is_derived(), state != State::UNWRITTEN);
            if self.lanes == 0 || rank(state) >= rank(self.state) {
                self.state = state;
            }
            self.bytes[lane] = self.bytes(lane) | bytes;
            self.lanes |= 1 << lane;
        }
    }

    /// Taints all of `lanes`, as computed from `other` in `from`.
    pub(crate) fn derive(&mut self, lanes: Mask, other: &Self, from: Mask) {
        if other.lanes & from != 0 {
            lanes_of(lanes).for_each(|lane| self.add(lane, u8::MAX, other.state.derived()));
        }
    }

    /// Takes the low `width` bytes of `other` in `lanes`.
    pub(crate) fn assign(&mut self, lanes: Mask, other: &Self, width: usize) {
        self.lanes &= !lanes;
        for lane in lanes_of(lanes & other.lanes) {
            self.add(lane, other.bytes[lane] & u8::MAX >> (8 - width), other.state);
        }
    }
}

/// A value for each lane.
#[derive(Clone, Debug, Default)]
pub(crate) struct Value {
    pub bits: [u64; LANES],
    pub taint: Taint,
    pub tags: LaneTags,
}

impl Value {
    #[inline]
    pub(crate) fn of(bits: [u64; LANES]) -> Self {
        Self { bits, taint: Taint::default(), tags: LaneTags::default() }
    }

    pub(crate) fn splat(bits: u64) -> Self {
        Self::of([bits; LANES])
    }

    pub(crate) fn from_fn(bits: impl FnMut(usize) -> u64) -> Self {
        Self::of(std::array::from_fn(bits))
    }

    /// Moves one lane of `other` into a lane that holds nothing yet.
    pub(crate) fn take_lane(&mut self, lane: usize, other: &Self, from: usize) {
        self.bits[lane] = other.bits[from];
        self.taint.add(lane, other.taint.bytes(from), other.taint.state);
        if !other.tags.is_empty() {
            self.tags.take_lane(lane, &other.tags, from);
        }
    }

    /// Shifted down by whole bytes.
    pub(crate) fn bytes_from(&self, byte: usize) -> Self {
        let taint = Taint { bytes: self.taint.bytes.map(|bytes| bytes >> byte), ..self.taint };
        let tags = if self.tags.is_empty() { LaneTags::default() } else { self.tags.bytes_from(byte) };
        Self { bits: self.bits.map(|bits| bits >> (8 * byte)), taint, tags }
    }

    /// The lanes whose lowest bit is set.
    pub(crate) fn true_lanes(&self) -> Mask {
        self.bits.iter().enumerate().fold(0, |mask, (lane, bits)| mask | (*bits as Mask & 1) << lane)
    }
}

/// Bytes with their states: a memory, or what is on its way to or from one.
#[derive(Clone, Debug, Default)]
pub(crate) struct Buffer {
    pub bytes: Vec<u8>,
    pub states: Vec<State>,
    pub tags: ByteTags,
}

impl Buffer {
    pub(crate) fn zeroed(length: usize) -> Self {
        Self { bytes: vec![0; length], states: vec![State::WRITTEN; length], tags: ByteTags::default() }
    }

    pub(crate) fn unwritten(length: usize) -> Self {
        Self { bytes: vec![0; length], states: vec![State::UNWRITTEN; length], tags: ByteTags::default() }
    }

    pub(crate) fn part(&self, at: usize, length: usize) -> Self {
        let (bytes, states) = (self.bytes[at..at + length].to_vec(), self.states[at..at + length].to_vec());
        Self { bytes, states, tags: self.tags.part(at, length) }
    }

    /// Makes the bytes from `start` to `end` unwritten, and drops any after them.
    pub(crate) fn renew(&mut self, start: usize, end: usize) {
        self.bytes.truncate(start);
        self.states.truncate(start);
        self.tags.truncate(start);
        self.bytes.resize(end, 0);
        self.states.resize(end, State::UNWRITTEN);
    }

    /// The little-endian number of `width` bytes at `at`.
    pub(crate) fn word(&self, at: usize, width: usize) -> u64 {
        match self.bytes[at..at + width] {
            [a, b] => u16::from_le_bytes([a, b]).into(),
            [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
            ref bytes => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
        }
    }

    /// The state of the worst of these bytes, unless all were written.
    pub(crate) fn taint(&self, at: usize, width: usize) -> Option<State> {
        let tainted = self.states[at..at + width].iter().copied().filter(|state| *state != State::WRITTEN);
        tainted.max_by_key(|state| state.is_derived())
    }

    pub(crate) fn set_word(&mut self, at: usize, width: usize, word: u64) {
        let bytes = word.to_le_bytes();
        match width {
            4 => self.bytes[at..at + 4].copy_from_slice(&bytes[..4]),
            _ => self.bytes[at..at + width].copy_from_slice(&bytes[..width]),
        }
    }

    /// Gives each of `lanes` the `width` bytes at `at(lane)`.
    pub(crate) fn gather(&self, lanes: Mask, width: usize, at: impl Fn(usize) -> usize) -> Value {
        let (mut value, is_clean) = (Value::default(), State::all_written(&self.states));
        for lane in lanes_of(lanes) {
            value.bits[lane] = self.word(at(lane), width);
            for byte in 0..if is_clean { 0 } else { width } {
                let state = self.states[at(lane) + byte];
                value.taint.add(lane, u8::from(state != State::WRITTEN) << byte, state);
            }
        }
        if !self.tags.is_empty() {
            value.tags = self.tags.gather(lanes, width, &at);
        }
        value
    }

    /// The reverse of [`gather`](Self::gather), into bytes that count as written.
    pub(crate) fn scatter(&mut self, value: &Value, lanes: Mask, width: usize, at: impl Fn(usize) -> usize) {
        lanes_of(lanes).for_each(|lane| self.set_word(at(lane), width, value.bits[lane]));
        for lane in lanes_of(lanes & value.taint.lanes) {
            for byte in (0..width).filter(|byte| value.taint.bytes(lane) >> byte & 1 == 1) {
                self.states[at(lane) + byte] = value.taint.state;
            }
        }
        if !value.tags.is_empty() {
            self.tags.scatter(&value.tags, lanes, width, &at);
        }
    }

    #[inline]
    pub(crate) fn copy_from(&mut self, at: usize, other: &Self, from: usize, length: usize) {
        self.set(at, &other.bytes[from..from + length], &other.states[from..from + length]);
        if !self.tags.is_empty() || !other.tags.is_empty() {
            self.tags.copy_from(at, &other.tags, from, length);
        }
    }

    #[inline]
    pub(crate) fn set(&mut self, at: usize, bytes: &[u8], states: &[State]) {
        copy(&mut self.bytes[at..], bytes);
        copy(&mut self.states[at..], states);
    }
}

/// The common sizes are spelt out, so that they need no call.
#[inline]
fn copy<T: Copy>(to: &mut [T], from: &[T]) {
    match from.len() {
        4 => to[..4].copy_from_slice(&from[..4]),
        16 => to[..16].copy_from_slice(&from[..16]),
        length => to[..length].copy_from_slice(from),
    }
}
