//! Filling a tile of keys from FP8 cache records.
//!
//! Each thread has one piece of every panel of one row. It fetches the piece's 8 bytes to where their 16 belong, and
//! widens them in place.

use heedful_core::{Attention, DeviceView, Error, Record, Result, Tensor};
use heedful_ptx::instruction::{Fp8, Half};
use heedful_ptx::tile::{FetchedTile, panel_columns};
use heedful_ptx::{Kernel, Val, Var};

use crate::kernels::records::{Part, Records, RecordsInKernel, aligned_copy};
use crate::kernels::sequences::KeyRun;
use crate::plan::PlanBuilder;

const HALF_PIECE_BYTES: i32 = 8;

/// The call's records, if it has any, or a copy of them that is aligned.
pub(super) fn plan(builder: &mut PlanBuilder<'_>, attention: &Attention<DeviceView>) -> Result<Option<Records>> {
    let (Some(record), cache) = (attention.problem().record(), attention.k()) else { return Ok(None) };
    if cache.layout().is_empty() {
        return Ok(Some(Records::new(record, cache)));
    }
    if !attention.values_are_in_keys() || attention.v().layout().shape() != cache.layout().shape() {
        let reason = "it takes one cache of records as both k and v, and was given two".into();
        return Err(Error::Unsupported { device: builder.card.device_name(), reason });
    }
    if Records::new(record, cache).are_aligned() {
        return Ok(Some(Records::new(record, cache)));
    }
    Ok(Some(Records::new(record, &aligned_copy(builder, cache)?)))
}

pub(super) struct RecordReader<'k> {
    record: Record,
    records: RecordsInKernel<'k>,
    /// The words of the scales of this thread's row, while that is on its way.
    scales: Vec<Var<'k, u32>>,
}

impl<'k> RecordReader<'k> {
    pub(super) fn new(k: &'k Kernel, record: Record, records: RecordsInKernel<'k>) -> Self {
        let words = match record {
            Record::V32 => 4,
            Record::V4 => 2,
        };
        Self { record, records, scales: (0..words).map(|_| k.var(0)).collect() }
    }

    /// Starts to fill `tile`, given where the key of a row lies.
    pub(super) fn fetch(&self, tile: FetchedTile<'k>, locate: impl FnOnce(Val<'k, i32>) -> KeyRun<'k>) {
        let (row, piece, places) = tile.own_row();
        let (run, own) = (locate(row), (piece * HALF_PIECE_BYTES).widen());
        let (exists, find) = (run.keys.gt(0), |part| self.records.find(part, [run.batch.widen(), run.row.widen()]));
        for (byte, words) in (0..).step_by(HALF_PIECE_BYTES as usize).zip(self.scales.chunks(2)) {
            let loaded = find(Part::Scales).offset(byte).load_vector_if::<2>(exists);
            words.iter().zip(loaded).for_each(|(word, value)| word.set(value));
        }
        let (rope, narrow) = places.split_last().expect("a tile has panels");
        let fp8 = find(Part::Fp8).offset(own);
        for (channel, place) in (0..).step_by(Self::panel()).zip(narrow) {
            place.fetch_half_piece(fp8.offset(channel), !exists);
        }
        for byte in [0, HALF_PIECE_BYTES] {
            rope.offset(byte).fetch_half_piece(find(Part::Rope).offset(own * 2 + i64::from(byte)), !exists);
        }
    }

    /// Widens and scales what this thread has fetched and waited for.
    pub(super) fn widen(&self, tile: FetchedTile<'k>) {
        let places = tile.own_row().2;
        let narrow: Vec<_> = places[..places.len() - 1].iter().map(|place| place.load_vector::<u32, 2>()).collect();
        for (panel, (words, place)) in narrow.into_iter().zip(places).enumerate() {
            let scale = self.scale(panel * Self::panel() / self.record.group());
            let [[a, b], [c, d]] = words.map(|word| Fp8::E4M3.widen(Half::BF16, word));
            place.store_vector([a, b, c, d].map(|pair| Half::BF16.scale(pair, scale)));
        }
    }

    /// That of a group, twice, in bf16.
    fn scale(&self, group: usize) -> Val<'k, u32> {
        match self.record {
            Record::V32 => Half::BF16.pack(self.scales[group].get().cast(), self.scales[group].get().cast()),
            Record::V4 => {
                // The first bit of the fraction makes 2⁻¹²⁷ of the lowest exponent, and NaN of the highest.
                let exponent = (self.scales[group / 4].get() >> (8 * (group % 4) as i32)) & 0xff;
                ((exponent << 7) | (exponent.eq(0) | exponent.eq(0xff)).select::<u32>(0x40, 0)) * 0x1_0001
            }
        }
    }

    fn panel() -> usize {
        panel_columns(Half::BF16.into()) as usize
    }
}
