//! All that follows from one seed: a disk, a few streams, and one broker after another.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;

use super::life::Life;
use super::machine::{Machine, recover};
use super::stats::{CrashPoint, Stats};
use super::tester::{Conditions, Tester};
use super::{EPOCH, wire};
use crate::config::{self, Access, Account, Credential, Secret};
use crate::sim::disk::{Hit, Image, SimDisk};

pub struct Run {
    pub rng: Rng,
    pub testers: Vec<Tester>,
    pub conditions: Conditions,
    pub stats: Stats,
    pub has_long_lives: bool,
    flips_bits: bool,
}

/// Names the seed of a run that fails.
pub struct SeedReporter(pub u64);

impl Drop for SeedReporter {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("Seed {0} failed. To replay it: scripts/simulate --replay {0}", self.0);
        }
    }
}

/// Adds what it went through to `stats`.
pub fn run(seed: u64, stats: &mut Stats, is_traced: bool) {
    let (_seed_reporter, mut rng) = (SeedReporter(seed), Rng::with_seed(seed));
    let has_accounts = seed.is_multiple_of(4);
    let testers =
        (0..[1, 1, 2, 3][rng.usize(..4)]).map(|number| Tester::new(number, has_accounts, rng.u64(..))).collect();
    let sync_interval = (rng.u8(..4) == 0).then(|| Duration::from_millis(rng.u64(1..2000)));
    let conditions = Conditions { sync_interval, is_traced, ..Conditions::default() };
    let (lives, has_long_lives, flips_bits) = (rng.u32(10..100), rng.bool(), rng.bool());
    let mut run = Run { rng, testers, conditions, stats: std::mem::take(stats), has_long_lives, flips_bits };
    run.testers.iter_mut().for_each(|tester| tester.workload.compresses = seed % 5 == 1);
    let (mut image, mut was_audited) = (Image::blank(), false);
    for life in 0..=lives {
        let machine = run.restart(image, was_audited);
        (image, was_audited) = Life::new(&mut run, machine, life == lives).run();
    }
    run.stats.count("seeds", 1);
    *stats = run.stats;
}

impl Run {
    /// Starts brokers until one gets through its recovery.
    fn restart(&mut self, mut image: Image, mut may_flip: bool) -> Machine {
        let mut was_power_cut = false;
        loop {
            if self.rng.u8(..100) < 60 {
                self.trace(format_args!("the power is cut"));
                self.stats.count("power cuts", 1);
                if may_flip && self.rng.u8(..100) < 30 {
                    self.flip_bit(&mut image);
                }
                image.cut_power(&mut self.rng);
                was_power_cut = true;
            }
            may_flip = false;
            self.conditions.now += Duration::from_millis(self.rng.u64(1..300));
            let disk = SimDisk::new(image, self.rng.u64(..));
            let operations = 4 + 5 * self.testers.len() as u32;
            let opened = match recover(&disk, operations, &mut self.rng, &mut self.stats) {
                Ok(opened) => opened,
                Err(crashed) => {
                    self.trace(format_args!("crashes in recovery"));
                    image = crashed;
                    continue;
                }
            };
            if self.rng.u8(..100) < 5 || self.conditions.now > EPOCH * self.testers[0].model.epoch + EPOCH / 6 {
                self.conditions.now = self.next_epoch();
            }
            let Conditions { now, sync_interval, .. } = self.conditions;
            self.testers.iter_mut().for_each(|tester| tester.handle_restart(now, was_power_cut));
            return Machine::start(disk, opened, self.access(), sync_interval, now, self.rng.fork());
        }
    }

    fn access(&self) -> Access {
        let mut access = Access::default();
        for name in self.testers.iter().filter_map(|tester| tester.account.as_ref()) {
            access.accounts.push(Account { jetstream: Some(Default::default()), ..Account::named(name) });
            access.users.push(config::User {
                name: name.clone(),
                credential: Credential::Password(Secret("pw".into())),
                account: name.clone(),
                permissions: None,
                connection_types: Vec::new(),
                proxy_required: false,
            });
        }
        access
    }

    /// Returns when it starts.
    pub fn next_epoch(&mut self) -> Duration {
        self.testers.iter_mut().for_each(|tester| tester.model.epoch += 1);
        EPOCH * self.testers[0].model.epoch
    }

    pub fn flip_bit(&mut self, image: &mut Image) {
        if !self.flips_bits || self.testers.iter().any(|tester| tester.damaged.is_some()) {
            return;
        }
        let Some(hit) = image.flip_bit(&mut self.rng) else { return };
        self.stats.count_damage(&hit);
        let damaged = if let Hit::Message(message) = &hit { wire::serial_in(&message.payload) } else { None };
        self.trace(format_args!("{}: {damaged:?}", hit.name()));
        for tester in self.testers.iter_mut().filter(|_| matches!(hit, Hit::Message(_) | Hit::Id)) {
            // An id may go with its record, so none of those so far is used again.
            tester.workload.ids.clear();
            tester.damaged = damaged;
        }
    }

    pub fn count_crash(&mut self, point: CrashPoint) {
        self.trace(format_args!("crashes: {point:?}"));
        self.stats.count_crash(point);
    }

    pub fn trace(&self, event: fmt::Arguments<'_>) {
        if self.conditions.is_traced {
            println!("{:?} == {event}", self.conditions.now);
        }
    }
}
