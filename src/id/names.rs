//! Checked names. Each is safe as one word of a sysfs write or a command line.

use std::fmt;

use super::digest::{digest, is_hex};
use super::token::Generation;
use crate::error::{Result, ensure};

const DIGEST_DIGITS: usize = 32;
/// What is left of them where an ID has no room for all.
const FEWEST_DIGITS: usize = 20;
const TOMBSTONE_MARK: &str = ".deleted-";
const ARRIVAL_MARK: &str = ".moving-";
const DEPARTURE_MARK: &str = ".moved-";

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
    /// Keeps apart the request names of orchestrators that share a pool.
    InstanceId
);
name_type!(PoolName);
name_type!(
    /// A RADOS namespace. The default one is empty.
    #[derive(Default)]
    Namespace
);
name_type!(ImageName);
name_type!(NamePrefix);

fn word(what: &str, text: &str, forbidden: &str) -> Result<String> {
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
    /// It also names a directory of credentials, hence the rules about paths.
    pub fn new(text: &str) -> Result<Self> {
        ensure!(!matches!(text, "." | ".."), Invalid, "clusterID must not be {text:?}");
        word("clusterID", text, ":/").map(Self)
    }
}

impl InstanceId {
    pub fn new(text: &str) -> Result<Self> {
        word("instance ID", text, "").map(Self)
    }
}

impl PoolName {
    pub fn new(text: &str) -> Result<Self> {
        word("pool name", text, "/@").map(Self)
    }
}

impl Namespace {
    pub fn new(text: &str) -> Result<Self> {
        if text.is_empty() {
            return Ok(Self(String::new()));
        }
        word("radosNamespace", text, "/@,").map(Self)
    }

    pub fn is_default(&self) -> bool {
        self.0.is_empty()
    }
}

impl NamePrefix {
    pub fn new(text: &str) -> Result<Self> {
        word("the prefix", text, "@:/").map(Self)
    }
}

impl Default for NamePrefix {
    fn default() -> Self {
        Self("csi-vol-".to_owned())
    }
}

impl ImageName {
    pub fn new(text: &str) -> Result<Self> {
        word("image name", text, "/@").map(Self)
    }

    /// The same request always gives the same name, so a retry needs no directory.
    pub fn derive(prefix: &NamePrefix, instance: &InstanceId, request_name: &str) -> Self {
        let digest = digest::<{ DIGEST_DIGITS / 2 }>(&[instance.0.as_bytes(), request_name.as_bytes()]);
        Self(format!("{prefix}{}", hex::encode(digest)))
    }

    /// A derived name with that many digits less, if it can spare them.
    pub(super) fn shortened(&self, digits: usize) -> Option<Self> {
        let kept = self.0.get(..self.0.len().checked_sub(digits)?)?;
        (digits <= DIGEST_DIGITS - FEWEST_DIGITS).then(|| Self(kept.to_owned()))
    }

    /// The name of a deleted volume's image, while it is kept for its snapshots.
    pub fn tombstone(&self, generation: Generation) -> Self {
        Self(format!("{self}{TOMBSTONE_MARK}{generation}"))
    }

    /// The name of the copy that a move makes, until that is the volume.
    pub fn arriving(&self, generation: Generation) -> Self {
        Self(format!("{}{ARRIVAL_MARK}{generation}", self.original()))
    }

    /// The name of the image that a moved volume has left, until that is removed.
    pub fn departed(&self, generation: Generation) -> Self {
        Self(format!("{}{DEPARTURE_MARK}{generation}", self.original()))
    }

    pub fn is_arriving(&self) -> bool {
        self.before(ARRIVAL_MARK).is_some()
    }

    /// The name without what [`Self::tombstone`], [`Self::arriving`] or [`Self::departed`] adds.
    pub fn original(&self) -> Self {
        let original = [TOMBSTONE_MARK, ARRIVAL_MARK, DEPARTURE_MARK].into_iter().find_map(|mark| self.before(mark));
        Self(original.unwrap_or(self.as_str()).to_owned())
    }

    fn before(&self, mark: &str) -> Option<&str> {
        self.0.rsplit_once(mark).filter(|(_, generation)| is_hex(generation, 6)).map(|(original, _)| original)
    }

    /// Whether the name has the shape that [`Self::derive`] gives, or is the tombstone of one.
    pub fn looks_derived(&self) -> bool {
        let name = self.original().0;
        name.get(name.len().saturating_sub(FEWEST_DIGITS)..).is_some_and(|tail| is_hex(tail, FEWEST_DIGITS))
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
    fn instance_and_request_name_do_not_run_together() {
        let name =
            |instance, request| ImageName::derive(&NamePrefix::default(), &InstanceId::new(instance).unwrap(), request);
        assert_ne!(name("ab", "c"), name("a", "bc"));
        assert!(name("a", "b").looks_derived());
        assert!(!ImageName::new("database").unwrap().looks_derived());
    }
}
