//! Converts the sectors of one LUKS volume into the sectors of a LUKS volume that has another volume key.

use crate::ceph::Extent;
use crate::host::luks::SectorCipher;

pub struct Reencryption {
    pub from: SectorCipher,
    pub to: SectorCipher,
}

impl Reencryption {
    /// Widens an extent of the source to whole sectors, and leaves out the LUKS header. `size` is the source's size.
    pub(super) fn sectors_of(&self, extent: Extent, size: u64) -> Extent {
        let data_offset = self.from.header.data_offset;
        let sector = self.from.header.sector_bytes;
        let start = extent.start.saturating_sub(data_offset) / sector * sector;
        let end = extent.end.saturating_sub(data_offset).next_multiple_of(sector);
        let end_of_last_sector = size.saturating_sub(data_offset) / sector * sector;
        data_offset + start..data_offset + end.min(end_of_last_sector)
    }

    /// Re-encrypts sectors that were read at `offset` of the source, and returns their offset in the target.
    pub(super) fn apply(&self, offset: u64, bytes: &mut [u8]) -> u64 {
        let within = offset - self.from.header.data_offset;
        self.from.reencrypt(&self.to, within, bytes);
        self.to.header.data_offset + within
    }
}
