//! The seeds that every test run tries. `CORELAY_SIM_SEED` names the first, and `CORELAY_SIM_REPLAY` one to trace.

use std::panic::catch_unwind;

use super::estate::Shape;
use super::run::run;
use crate::sim::{seeds, setting};

fn assert_promises_hold(shape: Shape) {
    if let Some(seed) = setting("REPLAY") {
        run(seed, shape, true);
        return;
    }
    let (first, mut crossings, mut failed) = (setting("SEED").unwrap_or(0), [0; 3], Vec::new());
    for seed in seeds(4).map(|offset| first + offset) {
        match catch_unwind(|| run(seed, shape, false)) {
            Ok(counts) => crossings.iter_mut().zip(counts).for_each(|(total, count)| *total += count),
            Err(_) => {
                println!("That was seed {seed} of {shape:?}. CORELAY_SIM_REPLAY={seed} traces it.");
                failed.push(seed);
            }
        }
    }
    assert!(failed.is_empty(), "seeds {failed:?} failed");
    assert!(!crossings.contains(&0), "in some weather no message crossed a link: {crossings:?}");
    println!("{shape:?}: {crossings:?} deliveries crossed a link in faults, churn and calm");
}

#[test]
fn a_mesh_keeps_its_promises_and_converges() {
    assert_promises_hold(Shape::Mesh);
}

#[test]
fn hubs_and_leaves_keep_their_promises_and_converge() {
    assert_promises_hold(Shape::Leaves);
}

#[test]
fn gateways_keep_their_promises_and_converge() {
    assert_promises_hold(Shape::Gateways);
}

#[test]
fn a_seed_replays_exactly() {
    for shape in [Shape::Leaves, Shape::Gateways] {
        assert_eq!(run(100, shape, false), run(100, shape, false), "{shape:?}");
    }
}
