//! The cipher settings of a new LUKS header, and the space that dm-integrity needs.

const MIB: u64 = 1 << 20;

/// The cipher settings of a volume, with the names that cryptsetup uses.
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
    /// Returns whether the cipher uses random IVs. Each sector's IV is then stored next to its integrity tag.
    pub fn has_random_ivs(self) -> bool {
        self.name.ends_with("-random")
    }

    /// Returns a slight overestimate of the extra space that dm-integrity needs for a volume of this size.
    pub fn integrity_bytes(self, capacity: u64) -> u64 {
        let Some(integrity) = self.integrity else { return 0 };
        let mac_bytes = if integrity.ends_with("512") { 64 } else { 32 };
        let iv_bytes = if self.has_random_ivs() { 16 } else { 0 };
        let tag_bytes = mac_bytes + iv_bytes;

        // The tags of each 16 MiB of data may be padded by 128 KiB. A partial last area needs as many tags as a full
        // area.
        let padding = capacity / 128 + 4 * MIB;
        let journal = (capacity / 64).min(64 * MIB);
        (capacity / self.sector_bytes * tag_bytes + padding + journal).next_multiple_of(MIB)
    }

    pub(super) fn arguments(self) -> Vec<String> {
        let mut arguments = vec![
            format!("--cipher={}", self.name),
            format!("--key-size={}", self.key_bits),
            format!("--sector-size={}", self.sector_bytes),
        ];
        if let Some(mode) = self.integrity {
            arguments.push(format!("--integrity={mode}"));
        }
        arguments
    }
}
