//! The random choices of a run, and its record of steps.

use std::time::Instant;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

/// A choice depends only on the seed and on the model, and never on an ID or on timing. So a seed repeats its steps.
pub struct Dice(TestRng);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.next_u64() as usize % limit
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Clone>(&mut self, items: &[T]) -> Option<T> {
        if items.is_empty() {
            return None;
        }
        Some(items[self.below(items.len())].clone())
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}

/// Prints the seed and the steps so far if the test fails.
pub struct History {
    seed: u64,
    start: Instant,
    lines: Vec<String>,
}

impl History {
    pub fn new(seed: u64) -> Self {
        Self { seed, start: Instant::now(), lines: Vec::new() }
    }

    pub fn add(&mut self, line: String) {
        self.lines.push(format!("{:6.1} s  {line}", self.start.elapsed().as_secs_f64()));
    }
}

impl Drop for History {
    fn drop(&mut self) {
        if std::thread::panicking() || std::env::var_os("MODEL_SEED").is_some() {
            crate::support::announce(&format!(
                "{}\nMODEL_SEED={} repeats these steps.",
                self.lines.join("\n"),
                self.seed
            ));
        }
    }
}
