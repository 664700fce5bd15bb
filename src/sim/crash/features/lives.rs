//! One broker after another on one disk, with kills, power cuts and damage between them, and faults in their recovery.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;

use super::faults::{DiskFaults, FaultSet};
use super::{Broker, Crashed};
use crate::config::Access;
use crate::jetstream::Opened;
use crate::sim::crash::machine::{Machine, recover};
use crate::sim::crash::run::SeedReporter;
use crate::sim::crash::stats::{CrashPoint, Stats, event};
use crate::sim::disk::{DamagedMessage, Hit, Image, SimDisk};

/// About how many operations on the disk a recovery takes.
const RECOVERY_OPERATIONS: u32 = 12;
/// A try to flip a bit fails if it picks a file that is blank, or has been hit before.
const FLIP_TRIES: usize = 4;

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
    faults: FaultSet,
    damaged: Vec<DamagedMessage>,
    stats: &'a mut Stats,
    is_traced: bool,
    _seed_reporter: SeedReporter,
}

impl<'a> Lives<'a> {
    pub fn new(seed: u64, faults: FaultSet, stats: &'a mut Stats, is_traced: bool) -> Self {
        let (mut rng, access, now, image) = (Rng::with_seed(seed), Access::default(), Duration::ZERO, Image::blank());
        Self {
            left: rng.u32(5..16),
            rng,
            access,
            now,
            file_bytes_max: u64::MAX,
            image: Some(image),
            faults,
            damaged: Vec::new(),
            stats,
            is_traced,
            _seed_reporter: SeedReporter(seed),
        }
    }

    /// The disk between two lives.
    pub fn image(&mut self) -> &mut Image {
        self.image.as_mut().expect("the last broker was handed to `end`")
    }

    pub fn next(&mut self) -> Option<Broker> {
        self.left = self.left.checked_sub(1)?;
        let mut image = self.image.take().expect("the last broker was handed to `end`");
        if self.faults != FaultSet::None && self.rng.u8(..100) < 30 {
            self.flip_bit(&mut image);
        }
        // Only a restart is promised to need no space.
        if self.faults == FaultSet::All && image.has_file("corelay.json") {
            match self.rng.u8(..100) {
                _ if self.left == 0 => image.free(),
                0..15 => image.fill(0),
                15..60 => image.free(),
                _ => {}
            }
        }
        Some(self.start(image, self.left == 0))
    }

    fn flip_bit(&mut self, image: &mut Image) {
        let Some(hit) = (0..FLIP_TRIES).find_map(|_| image.flip_bit(&mut self.rng)) else { return };
        self.stats.count_damage(&hit);
        self.trace(format_args!("{}", hit.name()));
        if let Hit::Message(message) = hit {
            self.trace(format_args!("message {} on {:.80} is damaged", message.seq, message.subject));
            self.damaged.push(message);
        }
    }

    /// Starts brokers until one gets through its recovery.
    fn start(&mut self, mut image: Image, is_last: bool) -> Broker {
        loop {
            if self.rng.u8(..100) < 70 {
                self.stats.count("power cuts", 1);
                image.cut_power(&mut self.rng);
            }
            self.now += Duration::from_millis(self.rng.u64(1..300));
            if self.file_bytes_max < u64::MAX {
                // What a crash has left is mended under the limit that it was written under.
                let unlimited = SimDisk::new(image, 0);
                Opened::read(&unlimited, 1).expect("the disk has no faults");
                image = unlimited.device().now.clone();
            }
            let disk = SimDisk::new(image, self.rng.u64(..));
            disk.device().file_bytes_max = self.file_bytes_max;
            let opened = match recover(&disk, RECOVERY_OPERATIONS, &mut self.rng, self.stats) {
                Ok(opened) => opened,
                Err(crashed) => {
                    image = crashed;
                    continue;
                }
            };
            self.trace(format_args!("starts, and the disk is full: {}", disk.device().now.is_filled()));
            let set = if is_last { FaultSet::None } else { self.faults };
            let faults = DiskFaults::new(set, self.now, &mut disk.device(), &mut self.rng);
            let machine = Machine::start(disk, opened, self.access.clone(), None, self.now, self.rng.fork());
            return Broker::new(machine, faults, self.damaged.clone(), self.rng.fork(), is_last, self.is_traced);
        }
    }

    /// Audits a restart from each place at which [`Broker::tear_appends_with`] has torn a write of this broker's.
    pub fn audit_each_tear(
        &mut self,
        broker: Broker,
        audit: impl Fn(&mut Broker) -> Result<(), Crashed>,
    ) -> Result<(), Crashed> {
        let images = std::mem::take(&mut broker.machine.disk.device().torn);
        assert!(!images.is_empty(), "no append was torn");
        for image in images {
            self.now = broker.machine.now();
            self.stats.count_crash(CrashPoint::Append);
            let mut next = self.start(image, true);
            audit(&mut next)?;
            next.machine.count_events(self.stats);
        }
        broker.machine.count_events(self.stats);
        Ok(())
    }

    /// Crashes the broker after a few more steps or a pause, unless it has crashed already.
    pub fn end(&mut self, mut broker: Broker) {
        _ = match self.rng.u8(..4) {
            0 => broker.pass(Duration::from_millis(self.rng.u64(..1500))),
            _ => broker.step_times(self.rng.usize(..60)),
        };
        broker.machine.count_events(self.stats);
        let mut device = broker.machine.disk.device();
        device.crash();
        self.stats.count_crash(broker.machine.crash_point.unwrap_or(CrashPoint::Other));
        self.stats.count_failures(&device);
        self.stats.count(event::NO_SPACE, broker.faults.refusals());
        self.image = device.crashed.take();
        self.now = broker.machine.now();
        self.trace(format_args!("crashes, and a write has failed: {}", device.has_failed_write));
    }

    fn trace(&self, event: fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{:?} == {event}", self.now);
        }
    }
}
