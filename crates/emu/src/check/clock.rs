//! Vector clocks: how far each agent's work is known to have come.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::machine::{LANES, Mask, lanes_of};

/// Counts from 1 for each agent.
pub(crate) type Time = u32;

/// What a warp does in order, each with a time of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    /// Its own instructions.
    Thread,
    /// `cp.async`.
    Copy,
    /// The reads of bulk copies that are awaited in groups.
    BulkRead,
    /// Their writes.
    BulkWrite,
    /// `wgmma`, kept by the first warp of a warpgroup for all four.
    Product,
}

impl Stream {
    pub(crate) const ALL: [Self; 5] = [Self::Thread, Self::Copy, Self::BulkRead, Self::BulkWrite, Self::Product];
}

/// Something in a cluster that accesses memory: a stream of a warp, or whatever signals one mbarrier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Agent(pub u32);

impl Agent {
    /// Threads come first, so that a clock stays short in a kernel with nothing asynchronous.
    pub(crate) fn of(stream: Stream, warp: usize, warps: usize) -> Self {
        Self((stream as usize * warps + warp) as u32)
    }

    pub(crate) fn belongs_to(self, stream: Stream, warps: usize) -> bool {
        self.0 as usize / warps == stream as usize
    }

    pub(crate) fn extra(index: usize, warps: usize) -> Self {
        Self((Stream::ALL.len() * warps + index) as u32)
    }
}

/// What is known of one agent.
#[derive(Clone, Default)]
struct Row {
    /// What holds for every lane.
    all: Time,
    /// How far it is sure to have executed, though nothing has ordered its accesses.
    executed: Time,
    lanes: Option<Rc<[Time; LANES]>>,
}

impl Row {
    fn at(&self, lane: usize) -> Time {
        self.lanes.as_ref().map_or(self.all, |lanes| lanes[lane].max(self.all))
    }

    fn latest(&self) -> Time {
        self.lanes.iter().flat_map(|lanes| **lanes).fold(self.all.max(self.executed), Time::max)
    }

    fn join(&mut self, other: &Self) {
        (self.all, self.executed) = (self.all.max(other.all), self.executed.max(other.executed));
        match (&self.lanes, &other.lanes) {
            (Some(own), Some(others)) if !Rc::ptr_eq(own, others) => {
                self.lanes = Some(Rc::new(std::array::from_fn(|lane| own[lane].max(others[lane]))));
            }
            (None, Some(_)) => self.lanes.clone_from(&other.lanes),
            _ => {}
        }
        let all = self.all;
        self.lanes.take_if(|lanes| lanes.iter().fold(0, |latest, time| latest.max(*time)) <= all);
    }
}

/// What is known of each of a cluster's agents.
#[derive(Clone, Default)]
pub(crate) struct Times(Vec<Row>);

impl Times {
    /// Those of `lanes` that are not known to have reached `time`.
    pub(crate) fn behind(&self, agent: Agent, lanes: Mask, time: Time) -> Mask {
        match self.0.get(agent.0 as usize) {
            Some(row) if row.all >= time => 0,
            Some(row) if row.lanes.is_some() => lanes_of(lanes).fold(0, |m, l| m | Mask::from(row.at(l) < time) << l),
            _ => lanes,
        }
    }

    pub(crate) fn executed(&self, agent: Agent) -> Time {
        self.0.get(agent.0 as usize).map_or(0, |row| row.executed)
    }

    /// The most that is known of any of its lanes.
    pub(crate) fn latest(&self, agent: Agent) -> Time {
        self.0.get(agent.0 as usize).map_or(0, Row::latest)
    }

    pub(crate) fn raise(&mut self, agent: Agent, time: Time) {
        self.row(agent).join(&Row { all: time, ..Row::default() });
    }

    pub(crate) fn raise_lanes(&mut self, agent: Agent, lanes: Mask, times: &[Time; LANES]) {
        let times: [Time; LANES] = std::array::from_fn(|lane| times[lane] * (lanes >> lane & 1));
        let all = times.into_iter().fold(Time::MAX, Time::min);
        let lanes = (times != [all; LANES]).then(|| Rc::new(times));
        if all > 0 || lanes.is_some() {
            self.row(agent).join(&Row { all, executed: 0, lanes });
        }
    }

    pub(crate) fn raise_executed(&mut self, agent: Agent, time: Time) {
        self.row(agent).join(&Row { executed: time, ..Row::default() });
    }

    pub(crate) fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), Row::default());
        self.0.iter_mut().zip(&other.0).for_each(|(row, other)| row.join(other));
    }

    /// Learns only that what `other` knows of has executed.
    pub(crate) fn join_loosely(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), Row::default());
        self.0.iter_mut().zip(&other.0).for_each(|(row, other)| row.executed = row.executed.max(other.latest()));
    }

    fn row(&mut self, agent: Agent) -> &mut Row {
        self.0.resize(self.0.len().max(agent.0 as usize + 1), Row::default());
        &mut self.0[agent.0 as usize]
    }
}

/// A way to memory other than the generic one, which sees generic writes only after a fence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Proxy {
    AsyncShared,
    AsyncGlobal,
    TensorMap,
}

/// The vector clocks of other clusters: what is known of each.
#[derive(Clone, Default)]
pub(crate) struct RemoteClocks(Option<Rc<BTreeMap<u64, Rc<Times>>>>);

impl RemoteClocks {
    pub(crate) fn get(&self, cluster: u64) -> Option<&Times> {
        self.0.as_ref()?.get(&cluster).map(|times| &**times)
    }

    pub(crate) fn learn(&mut self, cluster: u64, times: &Rc<Times>) {
        let known = Rc::make_mut(self.0.get_or_insert_default()).entry(cluster).or_insert_with(|| times.clone());
        join_shared(known, times);
    }

    pub(crate) fn join(&mut self, other: &Self) {
        let Some(others) = &other.0 else { return };
        let own = self.0.get_or_insert_with(|| others.clone());
        if !Rc::ptr_eq(own, others) {
            let smaller =
                if own.len() < others.len() { std::mem::replace(own, others.clone()) } else { others.clone() };
            for (cluster, times) in smaller.iter() {
                if !self.get(*cluster).is_some_and(|known| std::ptr::eq(known, &**times)) {
                    self.learn(*cluster, times);
                }
            }
        }
    }
}

fn join_shared(own: &mut Rc<Times>, other: &Rc<Times>) {
    if !Rc::ptr_eq(own, other) {
        Rc::make_mut(own).join(other);
    }
}

/// Everything that happens before some point.
#[derive(Clone, Default)]
pub(crate) struct Clock {
    pub known: Times,
    /// For each [`Proxy`], what a fence has made visible to it.
    fenced: [Option<Rc<Times>>; 3],
    pub remote: RemoteClocks,
    /// What has executed in other clusters, though nothing has ordered its accesses.
    pub executed_remotely: RemoteClocks,
}

impl Clock {
    pub(crate) fn join(&mut self, other: &Self) {
        self.known.join(&other.known);
        for (own, other) in self.fenced.iter_mut().zip(&other.fenced) {
            if let Some(other) = other {
                join_shared(own.get_or_insert_with(|| other.clone()), other);
            }
        }
        self.remote.join(&other.remote);
        self.executed_remotely.join(&other.executed_remotely);
    }

    pub(crate) fn fenced(&self, proxy: Proxy) -> Option<&Times> {
        self.fenced[proxy as usize].as_deref()
    }

    pub(crate) fn fence(&mut self, proxy: Proxy, times: &Rc<Times>) {
        join_shared(self.fenced[proxy as usize].get_or_insert_with(|| times.clone()), times);
    }
}
