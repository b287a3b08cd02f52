//! Reads the state of the journal of a mounted ext3 or ext4 filesystem. Nothing here writes, because a write would
//! block if the filesystem were frozen.

use super::Superblock;
use crate::error::Result;
use crate::host::device::{Device, read_attribute};

/// Where the filesystem's superblock keeps a copy of the block map of the journal's inode.
const BLOCK_MAP_OFFSET: u64 = 1024 + 0x10c;
/// The size of the header and the first entry of a node in an extent tree.
const NODE_BYTES: usize = 24;
const EXTENT_MAGIC: u64 = 0xf30a;
const MAX_EXTENT_DEPTH: usize = 5;
const JOURNAL_MAGIC: [u8; 4] = [0xc0, 0x3b, 0x39, 0x98];
const JOURNAL_ERRNO_OFFSET: usize = 0x20;

/// Returns whether the mounted filesystem uses a journal. A filesystem does not use its journal if it was mounted with
/// `noload` or `norecovery`.
pub fn is_journal_in_use(device: &Device) -> Result<bool> {
    let task = read_attribute(format!("/sys/fs/ext4/{}/journal_task", device.name()))?;
    Ok(task.is_some_and(|task| task != "<none>"))
}

/// Returns whether the kernel has aborted the journal. An aborted journal stops all writes, whatever the mount option
/// `errors` says. The kernel writes the error number to the journal's own superblock at once, and clears the number at
/// the next mount.
pub(super) fn is_journal_aborted(device: &Device) -> Result<bool> {
    if !is_journal_in_use(device)? {
        return Ok(false);
    }
    let Some(offset) = journal_offset(device, &Superblock::require(device)?)? else { return Ok(false) };
    let header = device.read(offset, JOURNAL_ERRNO_OFFSET + 4)?;
    Ok(header.starts_with(&JOURNAL_MAGIC) && header[JOURNAL_ERRNO_OFFSET..] != [0; 4])
}

/// Returns the byte offset of the journal's first block. Returns `None` if the block map does not lead to a block
/// inside the filesystem.
fn journal_offset(device: &Device, superblock: &Superblock) -> Result<Option<u64>> {
    let offset_of = |block: u64| block.checked_mul(superblock.block_size).filter(|&offset| offset < superblock.bytes);
    let mut node_offset = BLOCK_MAP_OFFSET;
    for _ in 0..=MAX_EXTENT_DEPTH {
        let node = device.read(node_offset, NODE_BYTES)?;
        let u16_at = |at: usize| u64::from(u16::from_le_bytes([node[at], node[at + 1]]));
        let u32_at = |at: usize| u16_at(at + 2) << 16 | u16_at(at);
        // ext3 has a list of blocks in place of a tree.
        if u16_at(0) != EXTENT_MAGIC {
            return Ok(offset_of(u32_at(0)));
        }
        let is_leaf = u16_at(6) == 0;
        if is_leaf {
            let first_block = u16_at(18) << 32 | u32_at(20);
            return Ok(offset_of(first_block));
        }
        let child_block = u16_at(20) << 32 | u32_at(16);
        let Some(child_offset) = offset_of(child_block) else { break };
        node_offset = child_offset;
    }
    Ok(None)
}
