//! Judging an indexer's lists. Keys whose scores are within their rounding of each other may change places.

use std::fmt;

use crate::reference::{Query, for_each_query};
use crate::tolerance::indexer_error;
use crate::{Indexer, Progress, Result, Tensor, View};

/// A list that no rounding of the scores explains.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WrongList {
    /// Its batch entry.
    pub batch: usize,
    /// Its place along the length of q.
    pub query: usize,
    reason: String,
}

impl fmt::Display for WrongList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the list of query {} in batch entry {} {}", self.query, self.batch, self.reason)
    }
}

/// Compares an indexer's result with the reference, and returns the first list that is wrong.
pub fn check_indexer(indexer: &Indexer<View<'_>>, out: View<'_>, progress: Progress<'_>) -> Result<Option<WrongList>> {
    indexer.check_lists(&out)?;
    let mut wrong = None;
    for_each_query(indexer, progress, |query| {
        let (batch, row) = (query.sequence.batch, query.row);
        let list: Vec<_> = (0..indexer.options().top).map(|nth| out.index([batch, row, 0, nth])).collect();
        if wrong.is_none() {
            wrong = fault(indexer, query, &list).map(|reason| WrongList { batch, query: row, reason });
        }
    })?;
    Ok(wrong)
}

fn fault(indexer: &Indexer<View<'_>>, query: &Query<'_>, list: &[i32]) -> Option<String> {
    let ((slots, filler), first) = (list.split_at(query.visible.min(list.len())), query.sequence.slots.start);
    let seen = first as i32..(first + query.visible) as i32;
    if !slots.is_sorted_by(|a, b| a < b)
        || !slots.iter().all(|it| seen.contains(it))
        || filler.iter().any(|&it| it != -1)
    {
        return Some(format!("is not {} rising slots within {seen:?}, and then -1: {list:?}", slots.len()));
    }
    // What each score may be at most if its key is listed, and otherwise at least.
    let bound = |key: usize| {
        let (is_listed, score) = (slots.binary_search(&((first + key) as i32)).is_ok(), query.score(key));
        let error =
            if score.is_finite() { indexer_error(query, key, indexer.attention().q().layout().dtype()) } else { 0.0 };
        (is_listed, if is_listed { score + error } else { score - error }, key)
    };
    let (listed, left_out): (Vec<_>, Vec<_>) = (0..query.visible).map(bound).partition(|key| key.0);
    let &(_, most, worst) = listed.iter().min_by(|a, b| a.1.total_cmp(&b.1))?;
    let &(_, least, best) = left_out.iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let [worst, best] = [worst, best].map(|key| format!("slot {}, whose score is {}", first + key, query.score(key)));
    (least > most).then(|| format!("has {worst}, but not {best}"))
}
