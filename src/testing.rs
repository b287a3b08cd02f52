//! Helpers for the unit tests.

use std::collections::BTreeMap;

use proptest::test_runner::{Config, RngSeed};

/// Returns a proptest config that generates the same cases on every run, unless `PROPTEST_RNG_SEED` sets another seed.
pub fn seeded() -> Config {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(0x0072_6264);
    }
    config
}

pub fn strings(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
}
