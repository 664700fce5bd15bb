//! The raw data of timed runs: HdrHistogram interval logs, and each message's times as CSV.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use crate::tools::bench::BenchError;
use crate::tools::bench::load::{Outcome, Sample};
use crate::tools::bench::results::{Case, Spin};

fn create(path: &Path) -> Result<BufWriter<File>, BenchError> {
    File::create(path).map(BufWriter::new).map_err(BenchError::write(path))
}

/// Values are nanoseconds. Each interval is tagged `SCENARIO/SERVER/RATE`, with `/spin0` where spinning was off,
/// or with the point of the grid.
pub struct HdrLog {
    path: PathBuf,
    file: BufWriter<File>,
    base: Option<SystemTime>,
}

impl HdrLog {
    pub fn create(path: &Path) -> Result<Self, BenchError> {
        Ok(Self { path: path.into(), file: create(path)?, base: None })
    }

    pub fn append(&mut self, scenario: &str, case: &Case, outcome: &Outcome) -> Result<(), BenchError> {
        let Some(rate) = case.rate else { return Ok(()) };
        let variant = match case.spin {
            _ if !case.settings.is_empty() => &format!("/{}", case.settings),
            Spin::Off => "/spin0",
            Spin::Default => "",
        };
        let server = case.server.trim_start_matches("nats://");
        let tag = format!("{scenario}/{server}/{rate}{variant}").replace([',', ' '], "_");
        self.write(&tag, outcome).map_err(BenchError::write(&self.path))
    }

    fn write(&mut self, tag: &str, outcome: &Outcome) -> io::Result<()> {
        let mut builder = IntervalLogWriterBuilder::new();
        // By convention the column of maxima is in milliseconds.
        builder.with_max_value_divisor(1e6);
        let base = *self.base.get_or_insert_with(|| {
            builder.add_comment("Latency in nanoseconds, from when each message was due");
            builder.with_start_time(outcome.began).with_base_time(outcome.began);
            outcome.began
        });
        let mut serializer = V2DeflateSerializer::new();
        let mut writer = builder.begin_log_with(&mut self.file, &mut serializer)?;
        let (first, length) = (outcome.began.duration_since(base).unwrap_or_default(), outcome.interval_ns);
        let length = Duration::from_nanos(length);
        for (interval, index) in outcome.intervals.iter().zip(0..) {
            let written = writer.write_histogram(interval, first + length * index, length, Tag::new(tag));
            written.map_err(|error| io::Error::other(error.to_string()))?;
        }
        self.file.flush()
    }
}

/// Times are nanoseconds from the start of the warm-up.
pub struct SampleFile {
    path: PathBuf,
    file: BufWriter<File>,
}

impl SampleFile {
    pub fn create(path: &Path) -> Result<Self, BenchError> {
        let mut file = create(path)?;
        writeln!(file, "rate,publisher,subscriber,seq,due_ns,sent_ns,received_ns").map_err(BenchError::write(path))?;
        Ok(Self { path: path.into(), file })
    }

    pub fn append(&mut self, rate: u64, samples: &[Sample]) -> Result<(), BenchError> {
        let written = samples.iter().try_for_each(
            |Sample { publisher, subscriber, seq, due_ns, sent_ns, received_ns, .. }| {
                writeln!(self.file, "{rate},{publisher},{subscriber},{seq},{due_ns},{sent_ns},{received_ns}")
            },
        );
        written.and_then(|()| self.file.flush()).map_err(BenchError::write(&self.path))
    }
}
