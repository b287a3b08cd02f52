//! The state of the journal of a mounted ext3 or ext4. It is found without a write, which would wait if the filesystem
//! were frozen.

use super::Superblock;
use crate::error::Result;
use crate::host::device::{Device, read_attribute};

/// Where the filesystem's superblock keeps a copy of the block map of the journal's inode.
const BLOCK_MAP_OFFSET: u64 = 1024 + 0x10c;
/// The header of an extent tree's node, and its first entry.
const NODE_BYTES: usize = 24;
const EXTENT_MAGIC: u64 = 0xf30a;
const MAX_EXTENT_DEPTH: usize = 5;
const JOURNAL_MAGIC: [u8; 4] = [0xc0, 0x3b, 0x39, 0x98];
const JOURNAL_ERRNO_OFFSET: usize = 0x20;

/// A filesystem that has a journal does not use it if it was mounted with `noload` or `norecovery`.
pub fn is_journal_in_use(device: &Device) -> Result<bool> {
    let task = read_attribute(format!("/sys/fs/ext4/{}/journal_task", device.name()))?;
    Ok(task.is_some_and(|task| task != "<none>"))
}

/// An aborted journal stops all writes, whatever the option `errors` says. The kernel puts the cause into the journal's
/// own superblock at once, and clears it at the next mount.
pub(super) fn is_journal_aborted(device: &Device) -> Result<bool> {
    if !is_journal_in_use(device)? {
        return Ok(false);
    }
    let Some(offset) = journal_offset(device, &Superblock::require(device)?)? else { return Ok(false) };
    let header = device.read(offset, JOURNAL_ERRNO_OFFSET + 4)?;
    Ok(header.starts_with(&JOURNAL_MAGIC) && header[JOURNAL_ERRNO_OFFSET..] != [0; 4])
}

/// `None` if the block map leads nowhere.
fn journal_offset(device: &Device, superblock: &Superblock) -> Result<Option<u64>> {
    let offset_of = |block: u64| block.checked_mul(superblock.block_size).filter(|&offset| offset < superblock.bytes);
    let mut node_offset = BLOCK_MAP_OFFSET;
    for _ in 0..=MAX_EXTENT_DEPTH {
        let node = device.read(node_offset, NODE_BYTES)?;
        let short = |at: usize| u64::from(u16::from_le_bytes([node[at], node[at + 1]]));
        let long = |at: usize| short(at + 2) << 16 | short(at);
        // ext3 has a list of blocks in place of a tree.
        if short(0) != EXTENT_MAGIC {
            return Ok(offset_of(long(0)));
        }
        let is_leaf = short(6) == 0;
        if is_leaf {
            return Ok(offset_of(short(18) << 32 | long(20)));
        }
        let Some(child_offset) = offset_of(short(20) << 32 | long(16)) else { break };
        node_offset = child_offset;
    }
    Ok(None)
}
