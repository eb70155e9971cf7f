//! Turns complete regions of shared and tensor memory into layouts.

use super::catalogue::{Entry, Heading};
use super::known::Known;
use super::layout::Holder;
use super::picture::Matrix;
use super::sheet::Region;
use super::source::Source;
use super::tag::{Form, Origin, origin_of};
use super::{Tracer, digest};
use crate::machine::Context;
use crate::program::Pc;

/// Fewer elements are no tile.
const MIN_ELEMENTS: usize = 16;
/// The most tiles that a region is cut into, as the stages of a pipeline are.
const MAX_PARTS: usize = 8;
/// A tensor memory's sheet holds a column's 128 lanes together, so that a range of columns is a range of bytes.
const COLUMN_BYTES: usize = 128 * 4;

pub(super) fn tensor_address(lane: usize, column: usize) -> usize {
    column * COLUMN_BYTES + lane * 4
}

#[derive(Clone, Copy)]
struct Cell {
    address: usize,
    origin: Origin,
    store: Pc,
}

impl Tracer {
    pub(super) fn describe(&mut self, context: &Context, holder: Holder, region: &Region) {
        let source = self.sources.get(region.source);
        let (width, cells) = whole_elements(region, source);
        let Some(first) = cells.first().filter(|_| cells.len() >= MIN_ELEMENTS) else { return };
        let pattern = digest(cells.iter().map(|cell| (cell.address, cell.origin.position - first.origin.position)));
        if !self.effort.admits(holder, context.program.ops[first.store as usize].likeness, region.source, pattern) {
            return;
        }
        let name = self.sources.name(region.source, context.memory);
        let heading = Heading { holder, source: name, pc: first.store, element_bytes: width };
        let painter = Painter { context, source, heading };
        painter.all(&cells).into_iter().for_each(|entry| self.catalogue.add(entry));
    }
}

/// The widest elements that a region's bytes all belong to.
fn whole_elements(region: &Region, source: &Source) -> (usize, Vec<Cell>) {
    let known = region.tags.iter().filter(|tag| tag.is_known());
    let widest =
        known.clone().map(|tag| if tag.form == Form::Raw { source.element_bytes() } else { tag.part.1.into() });
    let (widest, bytes) = (widest.max().unwrap_or(1), known.count());
    let cells = |width: usize| {
        let skipped = region.start.next_multiple_of(width) - region.start;
        let elements = region.tags.get(skipped..).unwrap_or_default().chunks_exact(width);
        let cell = |(address, tags)| Some(Cell { address, origin: origin_of(tags)?, store: tags[0].store.pc()? });
        (width, (region.start + skipped..).step_by(width).zip(elements).filter_map(cell).collect::<Vec<_>>())
    };
    let mut widths = [8, 4, 2, 1].into_iter().filter(|width| *width <= widest).map(cells);
    widths.find(|(width, cells)| width * cells.len() == bytes).unwrap_or_else(|| cells(widest))
}

struct Painter<'p> {
    context: &'p Context<'p>,
    source: &'p Source,
    heading: Heading,
}

impl Painter<'_> {
    /// `cells` are in the order of their addresses. If no one formula fits them, they may be several tiles.
    fn all(&self, cells: &[Cell]) -> Vec<Entry> {
        let whole = match self.entry(cells, true) {
            Some(entry) if !entry.has_copies() && !entry.has_tiles_for_rows() => return vec![entry],
            other => other,
        };
        let likeness = |cell: &Cell| self.context.program.ops[cell.store as usize].likeness;
        let mut by_store = cells.to_vec();
        by_store.sort_by_key(likeness);
        let stores: Vec<_> = by_store.chunk_by(|a, b| likeness(a) == likeness(b)).collect();
        let each_store = (2..=MAX_PARTS).contains(&stores.len()).then(|| {
            let tiles = |cells: &&[Cell]| self.each(&[cells]).or_else(|| self.parts(cells));
            stores.iter().map(tiles).collect::<Option<Vec<_>>>().map(|tiles| tiles.into_iter().flatten().collect())
        });
        each_store
            .flatten()
            .or_else(|| self.parts(cells))
            .unwrap_or_else(|| whole.or_else(|| self.entry(cells, false)).into_iter().collect())
    }

    /// Cuts at the widest gaps, into equal numbers of elements, or into equal stretches of memory.
    fn parts(&self, cells: &[Cell]) -> Option<Vec<Entry>> {
        let (start, end) = (cells[0].address, cells[cells.len() - 1].address);
        let widest = cells.windows(2).map(|pair| pair[1].address - pair[0].address).max()?;
        let at_gaps = cells.chunk_by(|a, b| 2 * (b.address - a.address) <= widest).collect();
        let by_count = (2..=MAX_PARTS).filter(|parts| cells.len().is_multiple_of(*parts));
        let by_count = by_count.map(|parts| cells.chunks(cells.len() / parts).collect());
        let stretches = (0..3).map(|halvings| (end - start).ilog2().saturating_sub(halvings));
        let by_stretch = stretches
            .map(|bits| cells.chunk_by(|a, b| (a.address - start) >> bits == (b.address - start) >> bits).collect());
        let cuts = [at_gaps].into_iter().chain(by_count).chain(by_stretch);
        cuts.filter(|parts: &Vec<_>| (2..=MAX_PARTS).contains(&parts.len())).find_map(|parts| self.each(&parts))
    }

    fn each(&self, parts: &[&[Cell]]) -> Option<Vec<Entry>> {
        parts
            .iter()
            .map(|cells| self.entry(cells, true).filter(|entry| cells.len() >= MIN_ELEMENTS && entry.is_whole()))
            .collect()
    }

    /// With formulas if `fits`, unless there are none; otherwise with a sample.
    fn entry(&self, cells: &[Cell], fits: bool) -> Option<Entry> {
        let (first, width) = (cells[0], self.heading.element_bytes);
        let heading = Heading { pc: first.store, ..self.heading.clone() };
        let matrix = |place: &dyn Fn(usize) -> [usize; 3]| {
            let placed = |cell: &Cell| (cell.origin.position, place(cell.address).map(|number| number as i64));
            Matrix::new(self.source, first.origin.bytes.into(), &cells.iter().map(placed).collect::<Vec<_>>())
        };
        if heading.holder == Holder::TensorMemory {
            let left = first.address / COLUMN_BYTES;
            let matrix = matrix(&|address| [address % COLUMN_BYTES / 4, address / COLUMN_BYTES - left, address % 4]);
            let matrix = matrix.with_rows_of(0);
            let formulas = if fits { matrix.formulas(3)? } else { Vec::new() };
            let known = Known::of_tensor_memory(&formulas, matrix.shape, width as i64);
            return Some(Entry::new(heading, format!("column {left}"), &matrix, formulas, known));
        }
        let matrix = matrix(&|address| [(address - first.address) / width, 0, 0]);
        if !fits {
            return Some(Entry::new(heading, self.shared_place(first.address, 0), &matrix, Vec::new(), None));
        }
        let tile = matrix.tile(width as i64, (first.address / width) as i64)?;
        let place = self.shared_place(first.address, tile.shift * width as i64);
        Some(Entry::new(heading, place, &tile.matrix, vec![tile.formula], tile.known))
    }

    /// The place that is `back` bytes before `address`.
    fn shared_place(&self, address: usize, back: i64) -> String {
        let (name, start) = variable_at(self.context, address);
        match (address - start) as i64 - back {
            0 => format!("`{name}`"),
            offset => format!("`{name}`{offset:+}"),
        }
    }
}

/// The name and the start of the shared variable that holds `address`.
pub(super) fn variable_at<'c>(context: &'c Context, address: usize) -> (&'c str, usize) {
    let layout = &context.entry.shared;
    match layout.variables.iter().find(|variable| variable.holds(address as u64, 1)) {
        Some(variable) => (&variable.name, variable.address as usize),
        None => (&layout.dynamic_name, layout.dynamic_start as usize),
    }
}
