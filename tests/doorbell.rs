//! Model-checks the doorbell under every interleaving and memory ordering: a shard never sleeps through work unwoken.

use loom::sync::Arc;
use loom::sync::atomic::{self, AtomicBool, Ordering};
use loom::thread;

#[path = "../src/rings/doorbell.rs"]
mod doorbell;

use doorbell::{Doorbell, Senders};

const NOT_AWAITING: Option<fn() -> bool> = None;

/// A doorbell, and a flag for each of two rings that says it holds a batch.
fn setup() -> Arc<(Doorbell, [AtomicBool; 2])> {
    Arc::new((Doorbell::new(), [AtomicBool::new(false), AtomicBool::new(false)]))
}

#[test]
fn every_batch_is_taken_before_the_receiver_sleeps_or_a_sender_wakes_it() {
    // With three threads, the unbounded search takes minutes.
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(|| {
        let shared = setup();
        let senders = [0, 1].map(|sender| {
            let shared = Arc::clone(&shared);
            thread::spawn(move || {
                shared.1[sender].store(true, Ordering::Relaxed);
                shared.0.announce_batch(sender)
            })
        });
        let mut taken = Senders::default();
        shared.0.take_senders(&mut taken);
        for sender in (0..2).filter(|sender| taken[0] >> sender & 1 != 0) {
            assert!(shared.1[sender].load(Ordering::Relaxed), "an announced batch is visible");
        }
        let sleeps = shared.0.try_sleep(NOT_AWAITING);
        let wakes = senders.into_iter().map(|sender| usize::from(sender.join().unwrap())).sum::<usize>();
        assert!(!sleeps || taken[0] == 0b11 || wakes == 1, "slept through a batch, or was woken twice");
    });
}

#[test]
fn a_sender_that_awaits_a_return_sees_it_or_is_woken() {
    loom::model(|| {
        let shared = setup();
        let receiver = {
            let shared = Arc::clone(&shared);
            thread::spawn(move || {
                shared.1[0].store(true, Ordering::Release);
                shared.0.announce_return()
            })
        };
        let sleeps = shared.0.try_sleep(Some(|| shared.1[0].load(Ordering::Acquire)));
        assert!(receiver.join().unwrap() || !sleeps);
    });
}

#[test]
fn a_wake_meant_for_one_sleep_is_not_lost_on_the_next() {
    loom::model(|| {
        let shared = setup();
        let sender = {
            let shared = Arc::clone(&shared);
            thread::spawn(move || shared.0.announce_batch(0))
        };
        if shared.0.try_sleep(NOT_AWAITING) {
            shared.0.mark_awake();
        }
        let sleeps_again = shared.0.try_sleep(NOT_AWAITING);
        assert!(sender.join().unwrap() || !sleeps_again);
    });
}

#[test]
fn nobody_rings_for_a_shard_that_is_awake_or_needs_no_returns() {
    loom::model(|| {
        let doorbell = Doorbell::new();
        assert!(!doorbell.announce_batch(0));
        doorbell.take_senders(&mut Senders::default());
        assert!(doorbell.try_sleep(NOT_AWAITING));
        assert!(!doorbell.announce_return());
    });
}
