//! From a requested range to a size.

use crate::ceph::DEFAULT_OBJECT_SIZE;
use crate::error::{Result, bail, ensure};

const SECTOR: u64 = 512;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// What an RBD object map can hold. Purging more without one would take weeks.
const MAX_OBJECTS: u64 = 256_000_000;

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct CapacityRange {
    required: Option<u64>,
    limit: Option<u64>,
}

impl CapacityRange {
    /// Zero leaves a bound open.
    pub fn new(required: i64, limit: i64) -> Result<Self> {
        let (Ok(required), Ok(limit)) = (u64::try_from(required), u64::try_from(limit)) else {
            bail!(Invalid, "required_bytes and limit_bytes must not be negative");
        };
        ensure!(
            limit == 0 || required <= limit,
            OutOfRange,
            "required_bytes {required} is more than limit_bytes {limit}"
        );
        Ok(Self { required: (required > 0).then_some(required), limit: (limit > 0).then_some(limit) })
    }

    pub fn is_open(&self) -> bool {
        *self == Self::default()
    }

    pub fn required(&self) -> u64 {
        self.required.unwrap_or(0)
    }

    pub fn admits(&self, size: u64) -> bool {
        self.required() <= size && self.limit.is_none_or(|limit| size <= limit)
    }

    /// The size of a copy of a source that has `source` bytes, which may have been rounded up to `minimum`.
    pub fn choose_for_copy(&self, source: u64, minimum: u64, object_size: Option<u64>) -> Result<u64> {
        let size = if self.required.is_none() || self.required == Some(source) {
            source
        } else {
            self.choose(minimum.min(source), object_size)?
        };
        ensure!(
            size >= source && self.admits(size),
            OutOfRange,
            "the source has {source} bytes; ask for at least that"
        );
        Ok(size)
    }

    /// A size of at least `minimum`. It is rounded up as ceph-csi does, to MiB below 1 GiB and
    /// to GiB above, and more finely where the limit demands.
    pub fn choose(&self, minimum: u64, object_size: Option<u64>) -> Result<u64> {
        let largest = MAX_OBJECTS * object_size.unwrap_or(DEFAULT_OBJECT_SIZE);
        let limit = self.limit.unwrap_or(u64::MAX);
        let wanted = self.required.unwrap_or(GIB.min(limit / SECTOR * SECTOR)).max(minimum).max(1);
        ensure!(
            wanted <= largest,
            OutOfRange,
            "{wanted} bytes is too large; with this objectSize the most is {largest}"
        );
        ensure!(minimum <= limit, OutOfRange, "limit_bytes is {limit}, but this volume needs at least {minimum} bytes");
        let units = [if wanted < GIB { MIB } else { GIB }, MIB, SECTOR];
        match units.into_iter().map(|unit| wanted.next_multiple_of(unit)).find(|&size| size <= limit.min(largest)) {
            Some(size) => Ok(size),
            None => bail!(OutOfRange, "no multiple of {SECTOR} bytes lies between required_bytes and limit_bytes"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::error::Kind;
    use crate::testing::seeded;

    fn choose(required: i64, limit: i64, minimum: u64) -> Result<u64, Kind> {
        CapacityRange::new(required, limit).and_then(|range| range.choose(minimum, None)).map_err(|error| error.kind())
    }

    #[test]
    fn sizes_round_up_as_far_as_the_limit_allows() {
        assert_eq!(choose(0, 0, 0), Ok(GIB));
        assert_eq!(choose(1, 0, 0), Ok(MIB));
        assert_eq!(choose(1, 0, 300 * MIB), Ok(300 * MIB));
        assert_eq!(choose((1 << 30) + 1, 0, 0), Ok(2 * GIB));
        assert_eq!(choose((1 << 30) + 1, 3 << 29, 0), Ok(GIB + MIB));
        assert_eq!(choose(1_000_000_000, 1_000_000_000, 0), Ok(1_000_000_000));
        assert_eq!(choose(0, 5 << 20, 0), Ok(5 * MIB));
    }

    #[test]
    fn impossible_ranges_are_refused() {
        assert_eq!(choose(-1, 0, 0), Err(Kind::Invalid));
        for (required, limit, minimum) in [(2, 1, 0), (513, 1023, 0), (0, 100, 0), (1, 1 << 20, GIB), (i64::MAX, 0, 0)]
        {
            assert_eq!(choose(required, limit, minimum), Err(Kind::OutOfRange));
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_size_is_found_exactly_when_one_exists(bits in 0..63_u32, seed in 0..i64::MAX, spread in prop::option::of(0..2048_i64)) {
            let required = (seed >> bits).max(1);
            let limit = spread.map_or(0, |spread| required.saturating_add(spread));
            let range = CapacityRange::new(required, limit).unwrap();
            let smallest = range.required().next_multiple_of(SECTOR);
            let possible = range.admits(smallest) && smallest <= MAX_OBJECTS * DEFAULT_OBJECT_SIZE;
            match range.choose(0, None) {
                Ok(size) => prop_assert!(range.admits(size) && size % SECTOR == 0 && size - range.required() < GIB),
                Err(error) => prop_assert!(!possible, "{error}"),
            }
        }
    }
}
