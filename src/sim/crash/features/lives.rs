//! One broker after another on one disk, with kills and power cuts between them and within their recovery.

use std::time::Duration;

use fastrand::Rng;

use super::Broker;
use crate::config::Access;
use crate::jetstream::Opened;
use crate::sim::crash::machine::Machine;
use crate::sim::crash::run::SeedReporter;
use crate::sim::crash::stats::{CrashPoint, Stats};
use crate::sim::disk::{Image, SimDisk};

pub struct Lives<'a> {
    pub rng: Rng,
    /// The accounts and users of the next broker.
    pub access: Access,
    /// Since the start of the run. A workload may move it on between two lives.
    pub now: Duration,
    /// The next broker's limit on the size of a file.
    pub file_bytes_max: u64,
    image: Option<Image>,
    left: u32,
    stats: &'a mut Stats,
    is_traced: bool,
    _seed_reporter: SeedReporter,
}

impl<'a> Lives<'a> {
    pub fn new(seed: u64, stats: &'a mut Stats, is_traced: bool) -> Self {
        let (mut rng, access, now, image) = (Rng::with_seed(seed), Access::default(), Duration::ZERO, Image::blank());
        Self {
            left: rng.u32(5..16),
            rng,
            access,
            now,
            file_bytes_max: u64::MAX,
            image: Some(image),
            stats,
            is_traced,
            _seed_reporter: SeedReporter(seed),
        }
    }

    /// The disk between two lives.
    pub fn image(&mut self) -> &mut Image {
        self.image.as_mut().expect("the last broker was handed to `end`")
    }

    /// Starts brokers until one gets through its recovery.
    pub fn next(&mut self) -> Option<Broker> {
        self.left = self.left.checked_sub(1)?;
        let mut image = self.image.take().expect("the last broker was handed to `end`");
        loop {
            if self.rng.u8(..100) < 70 {
                self.stats.count("power cuts", 1);
                image.cut_power(&mut self.rng);
            }
            self.now += Duration::from_millis(self.rng.u64(1..300));
            let disk = SimDisk::new(image, self.rng.u64(..));
            disk.device().crash_in = (self.rng.u8(..100) < 20).then(|| self.rng.u32(..12));
            disk.device().file_bytes_max = self.file_bytes_max;
            let opened = Opened::read(&disk, 1);
            let crashed = disk.device().crashed.take();
            if let Some(crashed) = crashed {
                *self.stats.crashes.entry(CrashPoint::Recovery).or_default() += 1;
                image = crashed;
                continue;
            }
            disk.device().crash_in = None;
            let opened = opened.unwrap_or_else(|error| panic!("the store cannot be opened: {error}"));
            let machine = Machine::start(disk, opened, self.access.clone(), None, self.now, self.rng.fork());
            return Some(Broker::new(machine, self.rng.fork(), self.left == 0, self.is_traced));
        }
    }

    /// Crashes the broker after a few more steps or a pause, unless it has crashed already.
    pub fn end(&mut self, mut broker: Broker) {
        _ = match self.rng.u8(..4) {
            0 => broker.pass(Duration::from_millis(self.rng.u64(..1500))),
            _ => broker.step_times(self.rng.usize(..60)),
        };
        let machine = broker.machine;
        machine.disk.device().crash();
        *self.stats.crashes.entry(machine.crash_point.unwrap_or(CrashPoint::Other)).or_default() += 1;
        (self.image, self.now) = (machine.disk.device().crashed.take(), machine.now());
        if self.is_traced {
            println!("{:?} == crashes", self.now);
        }
    }
}
