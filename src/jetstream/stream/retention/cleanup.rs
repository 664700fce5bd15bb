//! The removals and reviews that a stream has yet to carry out, and how far each has come.
//!
//! None of it is durable. After a restart it follows again from the stream's state.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::clock_steps::Replans;
use crate::base::ids::StreamSeq;
use crate::base::time::{SteadyTime, Timestamp};
use crate::jetstream::api::StreamConfig;
use crate::jetstream::stream::state::{OwedSweep, StreamState};
use crate::store::{Cursor, CursorBuilder, Filter, MatchScan, SubjectId, SubjectPass};

#[derive(Default)]
pub struct Cleanup {
    /// These subjects may be over `max_msgs_per_subject`: one for each message of the last command.
    pub(super) added_to: SmallVec<[SubjectId; 2]>,
    /// Any subject from here on may be over it.
    pub(super) subjects: Option<SubjectPass>,
    /// How far the first rollup has come, if its scope is a filter.
    pub(super) rollup_scan: Option<Box<MatchScan>>,
    /// The sweeps under way, oldest first: at most one for each consumer that went within a slice of a turn.
    pub(super) sweeps: VecDeque<Sweep>,
    pub replans: Replans,
    /// When the oldest message or id is next looked at.
    pub(super) expire_at: Option<SteadyTime>,
    /// The log could not be written when a marker was due, so nothing expires before this.
    pub(super) stalled_until: Timestamp,
    /// A message has gone for another reason than a limit, since the last publish.
    pub(super) has_made_room: bool,
}

/// A sweep that is under way.
pub(super) struct Sweep {
    pub filter: Filter,
    pub step: SweepStep,
}

pub(super) enum SweepStep {
    Counting(Box<CursorBuilder>),
    Removing(Cursor),
}

impl From<&OwedSweep> for Sweep {
    fn from(OwedSweep { from, patterns }: &OwedSweep) -> Self {
        Self {
            filter: Filter::new(patterns),
            step: SweepStep::Counting(Box::new(CursorBuilder::new(*from, StreamSeq::NONE))),
        }
    }
}

impl Cleanup {
    /// A restart may have come between a change and the removals that it called for.
    pub fn new(state: &StreamState) -> Self {
        let mut cleanup = Self { sweeps: state.sweeps().iter().map(Sweep::from).collect(), ..Self::default() };
        cleanup.follow_config(state.config());
        cleanup
    }

    /// Has every subject checked against the config's limit.
    pub fn follow_config(&mut self, config: &StreamConfig) {
        // A subject that refuses messages at its limit keeps those that it has when that is lowered.
        let trims_subjects = config.max_msgs_per_subject > 0 && !config.discard_new_per_subject;
        self.added_to.clear();
        self.subjects = trims_subjects.then(SubjectPass::default);
    }

    pub fn add_sweep(&mut self, sweep: &OwedSweep) {
        self.sweeps.push_back(Sweep::from(sweep));
    }

    #[inline]
    pub fn note_added(&mut self, config: &StreamConfig, subject: SubjectId) {
        if config.max_msgs_per_subject > 0 {
            self.added_to.push(subject);
        }
    }

    #[inline]
    pub fn take_has_made_room(&mut self) -> bool {
        std::mem::take(&mut self.has_made_room)
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        self.expire_at
    }
}
