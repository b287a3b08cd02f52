//! Seeded random runs of operations, checked after each step against a model of what they should leave.
//!
//! | File | Job |
//! |---|---|
//! | `operations` | The list of operations |
//! | `volumes`, `deletes`, `snapshots`, `reverts`, `moves`, `backups`, `takeover`, `pools` | Each operation, done to the cluster and to the model |
//! | `subjects`, `dice` | The random choices |
//! | `expected` | The model |
//! | `checks`, `transitions` | The comparison with the model, and with the life cycle table |
//! | `run`, `admin`, `vault_stub` | The controllers and the commands, Ceph, and Vault |

mod admin;
mod backups;
mod checks;
mod deletes;
mod dice;
mod expected;
mod moves;
mod operations;
mod pools;
mod reverts;
mod run;
mod snapshots;
mod subjects;
mod takeover;
mod transitions;
mod vault_stub;
mod volumes;

use operations::{CALLS, OTHERS, Operation};
use run::Run;

use crate::support::{Lab, rounds};

/// Only the seed in `MODEL_SEED`, or else the first `count` seeds.
fn seeds(count: usize) -> Vec<u64> {
    match std::env::var("MODEL_SEED") {
        Ok(seed) => vec![seed.parse().expect("MODEL_SEED must be a number")],
        Err(_) => (1..=count as u64).collect(),
    }
}

/// Runs each operation as often as the deck holds it, in a random order.
fn play<'a>(run: &mut Run, operations: impl Iterator<Item = &'a Operation>) {
    let mut deck = Vec::new();
    for operation in operations {
        deck.extend(std::iter::repeat_n(operation, operation.copies));
    }
    run.dice.shuffle(&mut deck);
    for operation in deck {
        run.history.add(operation.name.to_owned());
        (operation.apply)(run);
        run.make_room();
        run.wake_sleeper_if_due();
        run.check();
    }
}

#[test]
fn racing_cancelled_and_paused_calls_leave_what_the_model_says() {
    let mut run = Run::new(Lab::alone(&[]), seeds(1)[0]);
    run.pauses_left = rounds(5, 40);
    for _ in 0..rounds(5, 25) {
        play(&mut run, CALLS.iter());
    }
    run.finish();
}

#[test]
fn every_operation_in_any_order_leaves_what_the_model_says_and_takes_every_transition() {
    for seed in seeds(rounds(1, 4)) {
        // `hand-back` talks to the mgr. The Ceph user has no caps there, so the driver alone must empty the pools.
        let mut run = Run::new(Lab::alone(&["mgr"]), seed);
        run.create_pool();
        run.create_pool();
        for _ in 0..rounds(1, 3) {
            play(&mut run, CALLS.iter().chain(OTHERS));
        }
        // A background job may have reached a fail point before the call that was to be killed there.
        for _ in 0..2 {
            if !run.transitions.missing().is_empty() {
                play(&mut run, OTHERS.iter().filter(|operation| operation.name.contains("kill")));
            }
        }
        run.finish();
        run.transitions.assert_all_taken();
    }
}
