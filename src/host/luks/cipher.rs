//! What shapes a new LUKS header, and the room that it takes.

const MIB: u64 = 1 << 20;

/// In cryptsetup's spelling.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Cipher {
    pub name: &'static str,
    pub key_bits: u64,
    pub sector_bytes: u64,
    pub integrity: Option<&'static str>,
}

impl Default for Cipher {
    fn default() -> Self {
        Self { name: "aes-xts-plain64", key_bits: 512, sector_bytes: 512, integrity: None }
    }
}

impl Cipher {
    /// Each sector's IV is then kept beside its tag.
    pub fn has_random_ivs(self) -> bool {
        self.name.ends_with("-random")
    }

    /// A little more than dm-integrity takes beside a volume of this size.
    pub fn integrity_bytes(self, capacity: u64) -> u64 {
        let Some(integrity) = self.integrity else { return 0 };
        let tag_bytes = if integrity.ends_with("512") { 64 } else { 32 } + if self.has_random_ivs() { 16 } else { 0 };
        // The tags of each 16 MiB may be padded by 128 KiB, and the last stretch needs all of its own.
        let (padding, journal) = (capacity / 128 + 4 * MIB, (capacity / 64).min(64 * MIB));
        (capacity / self.sector_bytes * tag_bytes + padding + journal).next_multiple_of(MIB)
    }

    pub(super) fn arguments(self) -> Vec<String> {
        let shape = [
            ("cipher", self.name.to_owned()),
            ("key-size", self.key_bits.to_string()),
            ("sector-size", self.sector_bytes.to_string()),
        ];
        let all = shape.into_iter().chain(self.integrity.map(|mode| ("integrity", mode.to_owned())));
        all.map(|(option, value)| format!("--{option}={value}")).collect()
    }
}
