//! Validated names. Each name is safe to use as a single word in a sysfs write or on a command line.

use std::fmt;

use super::digest::{digest, is_hex};
use super::token::Generation;
use crate::error::{Result, ensure};

const DIGEST_DIGITS: usize = 32;
/// The fewest digits of the digest that a derived name keeps when it is shortened to fit into an ID.
const MIN_DIGEST_DIGITS: usize = 20;
const TOMBSTONE_SUFFIX: &str = ".deleted-";
const MIGRATION_TARGET_SUFFIX: &str = ".moving-";
const MIGRATION_SOURCE_SUFFIX: &str = ".moved-";

macro_rules! name_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

name_type!(
    /// The permanent key of a config entry.
    ClusterId
);
name_type!(
    /// Separates the request names of several orchestrators that share a pool.
    InstanceId
);
name_type!(PoolName);
name_type!(
    /// A RADOS namespace. The name of the default namespace is empty.
    #[derive(Default)]
    Namespace
);
name_type!(ImageName);
name_type!(NamePrefix);

/// Checks that `text` is a single word that contains no `forbidden` character. `what` names the value in errors.
fn validate_word(what: &str, text: &str, forbidden: &str) -> Result<String> {
    ensure!(!text.is_empty(), Invalid, "{what} must not be empty");
    ensure!(text.len() <= 255, Invalid, "{what} must not be longer than 255 bytes");
    ensure!(!text.starts_with('-'), Invalid, "{what} {text:?} must not start with '-'");
    for c in text.chars() {
        // The kernel splits words at byte 0xA0 too, which occurs inside some UTF-8 letters.
        let splits = c.is_whitespace() || c.encode_utf8(&mut [0; 4]).as_bytes().contains(&0xa0);
        let allowed = !splits && !c.is_control() && !forbidden.contains(c);
        ensure!(allowed, Invalid, "{what} {text:?} must not contain {c:?}");
    }
    Ok(text.to_owned())
}

impl ClusterId {
    /// Validates a clusterID. A clusterID is also the name of a directory of credentials, so it must not be a path.
    pub fn new(text: &str) -> Result<Self> {
        ensure!(!matches!(text, "." | ".."), Invalid, "clusterID must not be {text:?}");
        validate_word("clusterID", text, ":/").map(Self)
    }
}

impl InstanceId {
    pub fn new(text: &str) -> Result<Self> {
        validate_word("instance ID", text, "").map(Self)
    }
}

impl PoolName {
    pub fn new(text: &str) -> Result<Self> {
        validate_word("pool name", text, "/@").map(Self)
    }
}

impl Namespace {
    pub fn new(text: &str) -> Result<Self> {
        if text.is_empty() {
            return Ok(Self(String::new()));
        }
        validate_word("radosNamespace", text, "/@,").map(Self)
    }

    pub fn is_default(&self) -> bool {
        self.0.is_empty()
    }
}

impl NamePrefix {
    pub fn new(text: &str) -> Result<Self> {
        validate_word("the prefix", text, "@:/").map(Self)
    }
}

impl Default for NamePrefix {
    fn default() -> Self {
        Self("csi-vol-".to_owned())
    }
}

impl ImageName {
    pub fn new(text: &str) -> Result<Self> {
        validate_word("image name", text, "/@").map(Self)
    }

    /// Derives the image name for a request. The same request always gives the same name, so a retry finds the image
    /// without an index.
    pub fn derive(prefix: &NamePrefix, instance: &InstanceId, request_name: &str) -> Self {
        let digest = digest::<{ DIGEST_DIGITS / 2 }>(&[instance.0.as_bytes(), request_name.as_bytes()]);
        Self(format!("{prefix}{}", hex::encode(digest)))
    }

    /// Removes `digits` digits from the end of a derived name. Returns `None` if too few digits would be left.
    pub(super) fn shortened(&self, digits: usize) -> Option<Self> {
        if digits > DIGEST_DIGITS - MIN_DIGEST_DIGITS {
            return None;
        }
        let length = self.0.len().checked_sub(digits)?;
        Some(Self(self.0.get(..length)?.to_owned()))
    }

    /// Returns the name that the image of a deleted volume has while it is kept for its snapshots.
    pub fn tombstone(&self, generation: Generation) -> Self {
        Self(format!("{self}{TOMBSTONE_SUFFIX}{generation}"))
    }

    /// Returns the name that the target image of a migration has until the cutover.
    pub fn migration_target(&self, generation: Generation) -> Self {
        Self(format!("{}{MIGRATION_TARGET_SUFFIX}{generation}", self.original()))
    }

    /// Returns the name that the source image of a migration has from the cutover until it is removed.
    pub fn migration_source(&self, generation: Generation) -> Self {
        Self(format!("{}{MIGRATION_SOURCE_SUFFIX}{generation}", self.original()))
    }

    pub fn is_migration_target(&self) -> bool {
        self.without_suffix(MIGRATION_TARGET_SUFFIX).is_some()
    }

    /// Returns the name without the suffix of a tombstone, a migration target or a migration source.
    pub fn original(&self) -> Self {
        for suffix in [TOMBSTONE_SUFFIX, MIGRATION_TARGET_SUFFIX, MIGRATION_SOURCE_SUFFIX] {
            if let Some(original) = self.without_suffix(suffix) {
                return Self(original.to_owned());
            }
        }
        self.clone()
    }

    /// Returns the start of the name if the name ends with `suffix` and a generation.
    fn without_suffix(&self, suffix: &str) -> Option<&str> {
        let (original, generation) = self.0.rsplit_once(suffix)?;
        if is_hex(generation, 6) { Some(original) } else { None }
    }

    /// Returns whether [`Self::derive`] could have produced the name. A suffix from a deletion or a migration is
    /// ignored.
    pub fn looks_derived(&self) -> bool {
        let name = self.original().0;
        name.get(name.len().saturating_sub(MIN_DIGEST_DIGITS)..).is_some_and(|tail| is_hex(tail, MIN_DIGEST_DIGITS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_add_words_or_options() {
        for text in ["", "a b", "a\nb", "a\0b", "-a", "a/b", "a@b", "à"] {
            assert!(PoolName::new(text).is_err(), "{text:?}");
            assert!(NamePrefix::new(text).is_err(), "{text:?}");
        }
        assert!(Namespace::new("a,secret=b").is_err());
        assert!(ClusterId::new("..").is_err());
        assert!(ClusterId::new("a:b").is_err());
        assert!(PoolName::new(".schnell_größer-1").is_ok());
    }

    #[test]
    fn derived_names_keep_the_instance_and_the_request_name_separate() {
        let name =
            |instance, request| ImageName::derive(&NamePrefix::default(), &InstanceId::new(instance).unwrap(), request);
        assert_ne!(name("ab", "c"), name("a", "bc"));
        assert!(name("a", "b").looks_derived());
        assert!(!ImageName::new("database").unwrap().looks_derived());
    }
}
