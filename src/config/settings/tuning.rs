//! The sizes inside a shard that an experiment may vary. They change how fast it is, never what it does.

use crate::config::syntax::classify;
use crate::config::value::Value;
use crate::sublist::CacheSizes;

/// The sizes inside a shard. The defaults suit every load that the benchmarks cover.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tuning {
    /// The most bytes that a turn reads from a connection that streams.
    pub read_budget: usize,
    /// The subjects that each shard's L1 holds: a power of two, or 0 for no L1.
    pub l1_size: usize,
    /// The counters among which a change of subscriptions invalidates one.
    pub generation_stripes: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        let CacheSizes { l1_entries, stripes } = CacheSizes::default();
        Self { read_budget: Self::READ_BUDGET_MAX, l1_size: l1_entries, generation_stripes: stripes }
    }
}

impl Tuning {
    /// The size of a small receive buffer, below which `uring` cannot ration a read.
    pub const READ_BUDGET_MIN: usize = 4 << 10;
    /// The size of a large receive buffer.
    pub const READ_BUDGET_MAX: usize = 512 << 10;

    pub(crate) fn caches(&self) -> CacheSizes {
        CacheSizes { l1_entries: self.l1_size, stripes: self.generation_stripes }
    }

    /// Each key that is out of range, and why.
    pub(in crate::config) fn violations(&self) -> impl Iterator<Item = (&'static str, String)> {
        let Self { read_budget, l1_size, generation_stripes: stripes } = *self;
        let (l1_sizes, stripes_max) = (CacheSizes::L1_ENTRIES, CacheSizes::STRIPES_MAX);
        let (l1_min, l1_max) = (l1_sizes.start(), l1_sizes.end());
        [
            (
                "read_budget",
                (Self::READ_BUDGET_MIN..=Self::READ_BUDGET_MAX).contains(&read_budget),
                format!("{read_budget} bytes is not between 4KB and 512KB"),
            ),
            (
                "l1_size",
                l1_size == 0 || (l1_size.is_power_of_two() && l1_sizes.contains(&l1_size)),
                format!("{l1_size} is neither off nor a power of two from {l1_min} to {l1_max}"),
            ),
            (
                "generation_stripes",
                (1..=stripes_max).contains(&stripes),
                format!("{stripes} is not between 1 and {stripes_max}"),
            ),
        ]
        .into_iter()
        .filter_map(|(key, holds, cause)| (!holds).then_some((key, cause)))
    }
}

/// A flag's text as a file would have read it, so that `64KB` and `off` mean the same in both.
fn typed(value: &Value) -> Result<Value, String> {
    match value {
        Value::Argument(_) | Value::Text(_) => classify(value.text()?.trim().into()),
        _ => Ok(value.clone()),
    }
}

pub(in crate::config) fn read_budget(value: &Value) -> Result<usize, String> {
    match typed(value)? {
        size @ (Value::Integer(_) | Value::Size(..)) => size.count(),
        _ => Err(value.mismatch("a size like 64KB")),
    }
}

pub(in crate::config) fn l1_size(value: &Value) -> Result<usize, String> {
    match typed(value)? {
        Value::Bool(false) => Ok(0),
        count @ (Value::Integer(_) | Value::Size(..)) => count.count(),
        _ => Err(value.mismatch("a number of subjects, or off")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Loader, Memory, read_in_memory};

    fn from_file(keys: &str) -> Result<Tuning, String> {
        let config = read_in_memory(format!("corelay {{ {keys} }}").as_bytes());
        config.map(|config| config.runtime.tuning).map_err(|error| error.to_string())
    }

    #[test]
    fn a_file_a_variable_and_a_flag_take_the_same_words() {
        let expected = Tuning { read_budget: 65_536, l1_size: 0, generation_stripes: 1 };
        assert_eq!(from_file("read_budget: 64KB, l1_size: off, generation_stripes: 1"), Ok(expected));
        assert_eq!(from_file("read_budget: '64kib', l1_size: 0, generation_stripes: 1"), Ok(expected));
        let source =
            Memory::default().with_variable("CORELAY_L1_SIZE", "OFF").with_variable("CORELAY_GENERATION_STRIPES", "1");
        let mut loader = Loader::new(&source);
        loader.read_environment();
        loader.set_flag("--read_budget", "read_budget", "64KiB".into());
        assert_eq!(loader.finish().unwrap().runtime.tuning, expected);
    }

    #[test]
    fn a_value_out_of_range_is_refused_with_its_place() {
        for (keys, cause) in [
            ("read_budget: 1MB", "read_budget: 1048576 bytes is not between 4KB and 512KB"),
            ("read_budget: 4k", "read_budget: 4000 bytes is not between"),
            ("read_budget: off", "expected a size like 64KB"),
            ("l1_size: 16k", "l1_size: 16000 is neither off nor a power of two from 4 to 65536"),
            ("l1_size: 2", "neither off nor"),
            ("l1_size: on", "expected a number of subjects, or off"),
            ("l1_size: -4", "-4 is negative"),
            ("generation_stripes: 0", "generation_stripes: 0 is not between 1 and 256"),
        ] {
            let error = from_file(keys).unwrap_err();
            assert!(error.starts_with("main:1") && error.contains(cause), "{keys}: {error}");
        }
    }
}
