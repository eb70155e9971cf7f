//! Sequences of different lengths, and where their rows and keys lie. It shares no code with the library's reading.

use std::fmt;
use std::ops::Range;

use heedful::Anchor;

use super::data::hash;
use super::{Case, Role};

/// One sequence.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Lengths {
    pub queries: usize,
    pub keys: usize,
    /// Unused slots before the keys.
    pub padding: usize,
    /// Unused slots after them, at least.
    pub spare: usize,
}

impl From<(usize, usize)> for Lengths {
    fn from((queries, keys): (usize, usize)) -> Self {
        Self { queries, keys, padding: 0, spare: 0 }
    }
}

impl Lengths {
    fn slots(self) -> usize {
        self.padding + self.keys + self.spare
    }
}

/// How the slots of k and v are dealt to sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keys {
    /// A batch entry each.
    Cached,
    /// One after the other.
    Packed,
    /// Pages of this size, shuffled.
    Paged(usize),
}

/// A call gets `kv_lengths` and `left_padding` only where they say something.
#[derive(Clone, Copy)]
pub(crate) struct Sequences {
    lengths: [Lengths; 8],
    listed: usize,
    /// If not, every sequence has as many queries as the first.
    pub packs_queries: bool,
    pub keys: Keys,
    /// Rows at the end of packed tensors that belong to no sequence.
    pub unclaimed: usize,
    /// How many of their first pages all sequences share.
    pub shared_pages: usize,
}

impl Sequences {
    /// Queries are packed if their numbers differ. A batch that is larger than the list repeats it.
    pub(crate) fn new(keys: Keys, list: &[impl Into<Lengths> + Copy]) -> Self {
        let mut lengths = [Lengths::default(); 8];
        list.iter().enumerate().for_each(|(nth, &one)| lengths[nth] = one.into());
        let packs_queries = lengths[..list.len()].iter().any(|one| one.queries != lengths[0].queries);
        Self { lengths, listed: list.len(), packs_queries, keys, unclaimed: 0, shared_pages: 0 }
    }

    pub(crate) fn packed(self) -> Self {
        Self { packs_queries: true, ..self }
    }

    pub(crate) fn unclaimed(self, unclaimed: usize) -> Self {
        Self { unclaimed, ..self }
    }

    pub(crate) fn sharing(self, shared_pages: usize) -> Self {
        Self { shared_pages, ..self }
    }

    pub(super) fn listed(&self) -> usize {
        self.listed
    }

    fn nth(&self, nth: usize) -> Lengths {
        let lengths = self.lengths[nth % self.listed.max(1)];
        Lengths { queries: if self.packs_queries { lengths.queries } else { self.lengths[0].queries }, ..lengths }
    }
}

impl fmt::Debug for Sequences {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { packs_queries, keys, unclaimed, shared_pages, .. } = self;
        let list = (0..self.listed).map(|nth| self.nth(nth)).map(|it| [it.queries, it.padding, it.keys, it.spare]);
        write!(f, "[queries, padding, keys, spare] {:?}, {keys:?} keys, ", list.collect::<Vec<_>>())?;
        write!(f, "packs queries {packs_queries}, {unclaimed} rows unclaimed, {shared_pages} pages shared")
    }
}

/// Where one sequence lies.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub batch: usize,
    pub rows: Range<usize>,
    /// In the gradients of k and v, and in k and v unless they are paged.
    pub kv_batch: usize,
    /// The slots that hold its keys.
    pub slots: Range<usize>,
    /// All of its slots.
    room: Range<usize>,
}

/// Where all sequences of a case lie.
pub(crate) struct Geometry {
    pub spans: Vec<Span>,
    /// The first two axes of q.
    pub rows: [usize; 2],
    /// Those of k's gradient.
    pub slots: [usize; 2],
    /// Those of k.
    pub pool: [usize; 2],
    sequences: Sequences,
    /// Row by row, with no page wherever no query sees a key.
    pages: Vec<Option<usize>>,
}

impl Geometry {
    pub(crate) fn of(case: &Case) -> Self {
        let sequences = case.sequences.unwrap_or_else(|| Sequences::new(Keys::Cached, &[(case.q_len, case.kv_len)]));
        let widest = (0..sequences.listed).map(|nth| sequences.nth(nth).slots()).max().unwrap_or(0);
        let room = if let Keys::Paged(size) = sequences.keys { widest.next_multiple_of(size) } else { widest };

        let (packs_queries, packs_keys) = (sequences.packs_queries, sequences.keys == Keys::Packed);
        let (mut next_row, mut next_slot) = (0, 0);
        let span = |nth: usize| {
            let lengths = sequences.nth(nth);
            let (batch, row) = if packs_queries { (0, next_row) } else { (nth, 0) };
            let (kv_batch, room) =
                if packs_keys { (0, next_slot..next_slot + lengths.slots()) } else { (nth, 0..room) };
            let (rows, first) = (row..row + lengths.queries, room.start + lengths.padding);
            (next_row, next_slot) = (rows.end, room.end);
            Span { batch, rows, kv_batch, slots: first..first + lengths.keys, room }
        };
        let spans = (0..case.batch).map(span).collect();

        let rows =
            if packs_queries { [1, next_row + sequences.unclaimed] } else { [case.batch, sequences.nth(0).queries] };
        let slots = if packs_keys { [1, next_slot + sequences.unclaimed] } else { [case.batch, room] };
        let mut geometry = Self { spans, rows, slots, pool: slots, sequences, pages: Vec::new() };
        if let Keys::Paged(size) = sequences.keys {
            geometry.deal_pages(case, size);
        }
        geometry
    }

    fn deal_pages(&mut self, case: &Case, size: usize) {
        let columns = self.slots[1] / size;
        self.pool = [case.batch * columns + 1, size];
        let mut shuffled: Vec<_> = (0..self.pool[0]).collect();
        shuffled.sort_by_cached_key(|&page| hash(case.seed, Role::PageTable, [0, 0, 0, page]));
        // A kernel that takes page 0 for an unused entry should meet poison there, most of the time.
        if !case.seed.is_multiple_of(4) {
            shuffled.sort_by_key(|&page| page == 0);
        }
        for (nth, span) in self.spans.iter().enumerate() {
            let seen = seen_slots(case, span);
            self.pages.extend((0..columns).map(|column| {
                let owner = if column < self.sequences.shared_pages { 0 } else { nth };
                let is_seen = seen.start.max(column * size) < seen.end.min((column + 1) * size);
                is_seen.then(|| shuffled[owner * columns + column])
            }));
        }
    }

    /// The first two indices, in `role`, of a sequence's query or key. A key in a page that no query sees is nowhere.
    pub(crate) fn locate(&self, role: Role, sequence: usize, position: usize) -> Option<[usize; 2]> {
        let span = &self.spans[sequence];
        let slot = span.slots.start + position;
        match (role, self.sequences.keys) {
            (Role::K | Role::V, Keys::Paged(size)) => {
                Some([self.pages[(sequence * self.slots[1] + slot) / size]?, slot % size])
            }
            (Role::K | Role::V | Role::DK | Role::DV, _) => Some([span.kv_batch, slot]),
            _ => Some([span.batch, span.rows.start + position]),
        }
    }

    /// How many queries or keys a sequence has in `role`.
    pub(crate) fn length(&self, role: Role, sequence: usize) -> usize {
        let Span { rows, slots, .. } = &self.spans[sequence];
        if matches!(role, Role::K | Role::V | Role::DK | Role::DV) { slots.len() } else { rows.len() }
    }

    /// The shape and the entries of a table of lengths or pages, if the call has it.
    pub(super) fn table(&self, role: Role) -> Option<([usize; 4], Vec<i32>)> {
        let each = |entry: fn(&Span) -> usize| self.spans.iter().map(move |span| entry(span) as i32);
        let any = |holds: fn(&Span) -> bool| self.spans.iter().any(holds);
        let entries: Vec<_> = match (role, self.sequences.keys) {
            (Role::CuSeqlensQ, _) if self.sequences.packs_queries => {
                [0].into_iter().chain(each(|span| span.rows.end)).collect()
            }
            (Role::CuSeqlensK, Keys::Packed) => [0].into_iter().chain(each(|span| span.room.end)).collect(),
            (Role::KvLengths, _) if any(|span| span.slots.end < span.room.end) => {
                each(|span| span.slots.end - span.room.start).collect()
            }
            (Role::LeftPadding, _) if any(|span| span.slots.start > span.room.start) => {
                each(|span| span.slots.start - span.room.start).collect()
            }
            (Role::PageTable, Keys::Paged(size)) => {
                // A freed page's number may be left in the table. This one holds poison.
                let freed = (0..self.pool[0]).find(|&page| !self.pages.contains(&Some(page))).expect("one is spare");
                let unused = [freed as i32, -1, freed as i32, i32::MAX, freed as i32, -1, i32::MIN];
                let entry = |(page, unused): (&Option<usize>, i32)| page.map_or(unused, |page| page as i32);
                let entries = self.pages.iter().zip(unused.into_iter().cycle()).map(entry).collect();
                return Some(([1, 1, self.spans.len(), self.slots[1] / size], entries));
            }
            _ => return None,
        };
        Some(([1, 1, 1, entries.len()], entries))
    }
}

/// From the first slot that a sequence's first query sees to the last that its last query sees.
fn seen_slots(case: &Case, span: &Span) -> Range<usize> {
    let (queries, keys) = (span.rows.len() as i128, span.slots.len() as i128);
    let first_position = if case.options.anchor == Anchor::TopLeft { 0 } else { keys - queries };
    let (left, right) = case.options.window;
    let right = if case.options.causal { Some(0) } else { right };
    let start = left.map_or(0, |left| first_position - left as i128);
    let end = right.map_or(keys, |right| first_position + queries + right as i128);
    let slot = |key: i128| span.slots.start + key.clamp(0, keys) as usize;
    if queries == 0 { 0..0 } else { slot(start)..slot(end) }
}
