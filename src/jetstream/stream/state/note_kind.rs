//! The number that a note starts with. `docs/reference/store-format.md` gives the layout of those that are stored.

pub const STREAM: u64 = 1;
pub const CONSUMER: u64 = 2;
pub const PROGRESS: u64 = 3;
pub const DELETION: u64 = 4;
/// A kind of its own, so that a corelay that knows no accounts leaves the stream alone rather than serve it in `$G`.
pub const STREAM_OF_ACCOUNT: u64 = 5;
pub const BEGAN_EMPTY: u64 = 6;
pub const ROLLUP: u64 = 10;
pub const TTLS: u64 = 11;
pub const SCHEDULES: u64 = 12;
pub const UNSCHEDULED: u64 = 13;
pub const AGED: u64 = 14;
pub const SWEEP: u64 = 15;
pub const CLOCK_STEP: u64 = 16;
pub const POSITION: u64 = 20;
/// These two carry progress with held messages or dead letters, which a corelay that knows neither would misread.
pub const EXTENDED_CONSUMER: u64 = 30;
pub const EXTENDED_PROGRESS: u64 = 31;
/// Only a checkpoint has this note, so no lost record can leave a whole stream looking unfinished.
pub const UNFINISHED: u64 = 50;
pub const IMPORTED: u64 = 51;

// These are only ever effects, and are never stored.

/// A [`ROLLUP`] that gives its subject as text, where the log gives the number that its own store uses.
pub const ROLLUP_OF_SUBJECT: u64 = 100;
pub const POSTPONED: u64 = 101;
pub const FINISHED: u64 = 102;
