//! What a device holds. A read that fails is an error, never "nothing".

use super::journal::is_journal_aborted;
use super::{Filesystem, growth_marker};
use crate::error::{Result, bail, error};
use crate::fail_point;
use crate::host::device::{Device, read_attribute};
use crate::host::program::Program;
use crate::progress::step;

/// Signatures and partition tables sit this close to either end of a device.
const EDGE_BYTES: u64 = 4 << 20;
const PIECE_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Superblock {
    pub filesystem: Filesystem,
    pub block_size: u64,
    pub bytes: u64,
    /// xfs only: its mkfs was cut short. ext4 gets its superblock last.
    pub is_unfinished: bool,
    /// ext4 only: it has errors on record, or it has no journal and was not unmounted.
    pub needs_check: bool,
    /// ext4 only: the journal may hold changes. The kernel clears this flag when it unmounts or freezes the filesystem.
    pub needs_replay: bool,
    /// ext4 only: when it was last mounted for writing, in seconds since 1970.
    pub mounted_at: u64,
    /// ext4 only: a growth without a mount has begun since then, and has not ended.
    pub is_half_grown: bool,
    /// ext4 only: the size up to which growth moves nothing that is there.
    pub reserved_bytes: u64,
}

impl Superblock {
    pub const PROBE_BYTES: usize = 2048;

    pub fn read(device: &Device) -> Result<Option<Self>> {
        fail_point::named("stage.probe");
        step(format_args!("reading the superblock of {device}"));
        Ok(Self::parse(&device.read(0, Self::PROBE_BYTES)?))
    }

    /// For a device that is known to hold a filesystem.
    pub fn require(device: &Device) -> Result<Self> {
        Self::read(device)?.ok_or_else(|| error!(Precondition, "the superblock of {device} is damaged"))
    }

    pub fn parse(start: &[u8]) -> Option<Self> {
        Self::xfs(start).or_else(|| Self::ext4(start))
    }

    /// How many errors ext4 has met on a mounted device since its last check.
    pub fn errors_on_record(device: &Device) -> Result<u64> {
        let count = read_attribute(format!("/sys/fs/ext4/{}/errors_count", device.name()))?;
        Ok(count.and_then(|count| count.parse().ok()).unwrap_or(0))
    }

    /// Whether ext4 has met an error since it was mounted, and takes no more writes because its options say so or
    /// its journal is aborted. Some kernels, such as late releases of 6.1, show that state in no flag of the mount.
    pub fn has_stopped_on_error(device: &Device) -> Result<bool> {
        if is_journal_aborted(device)? {
            return Ok(true);
        }
        if Self::errors_on_record(device)? == 0 {
            return Ok(false);
        }
        let options = read_attribute(format!("/proc/fs/ext4/{}/options", device.name()))?.unwrap_or_default();
        if !options.lines().any(|option| option == "errors=remount-ro") {
            return Ok(false);
        }
        let failed_at = read_attribute(format!("/sys/fs/ext4/{}/last_error_time", device.name()))?;
        let failed_at: u64 = failed_at.and_then(|seconds| seconds.parse().ok()).unwrap_or(0);
        Ok(failed_at >= Self::require(device)?.mounted_at)
    }

    fn xfs(block: &[u8]) -> Option<Self> {
        let field = |offset: usize, width| Some(block.get(offset..offset + width)?.iter().fold(0, append_byte));
        let (block_size, blocks, in_progress) = (field(4, 4)?, field(8, 8)?, field(126, 1)?);
        (block.starts_with(b"XFSB") && block_size != 0).then_some(Self {
            filesystem: Filesystem::Xfs,
            block_size,
            bytes: blocks.checked_mul(block_size)?,
            is_unfinished: in_progress != 0,
            needs_check: false,
            needs_replay: false,
            mounted_at: 0,
            is_half_grown: false,
            reserved_bytes: 0,
        })
    }

    fn ext4(start: &[u8]) -> Option<Self> {
        const MAGIC: u64 = 0xef53;
        const STATE_CLEAN: u64 = 1;
        const NEEDS_RECOVERY: u64 = 0x4;
        const WIDE_COUNTS: u64 = 0x80;
        const HAS_JOURNAL: u64 = 0x4;
        /// With any other, the kernel does not mount it as ext3.
        const EXT3_FEATURES: u64 = 0x16;
        const EXT3_READ_FEATURES: u64 = 0x7;
        let block = start.get(1024..)?;
        let field = |offset: usize, width| Some(block.get(offset..offset + width)?.iter().rev().fold(0, append_byte));
        let (magic, state, features, size_shift) = (field(0x38, 2)?, field(0x3a, 2)?, field(0x60, 4)?, field(0x18, 4)?);
        if magic != MAGIC || size_shift > 6 {
            return None;
        }
        let block_size = 1024_u64 << size_shift;
        let (high_blocks, descriptor_size) =
            if features & WIDE_COUNTS == 0 { (0, 32) } else { (field(0x150, 4)?, field(0xfe, 2)?) };
        let bytes = (high_blocks << 32 | field(0x4, 4)?).checked_mul(block_size)?;
        let spare_groups = field(0xce, 2)? * block_size.checked_div(descriptor_size)?;
        let mounted_at = field(0x2c, 4)?;
        let has_journal = field(0x5c, 4)? & HAS_JOURNAL != 0;
        let is_ext3 = has_journal && features & !EXT3_FEATURES == 0 && field(0x64, 4)? & !EXT3_READ_FEATURES == 0;
        Some(Self {
            filesystem: if is_ext3 { Filesystem::Ext3 } else { Filesystem::Ext4 },
            block_size,
            bytes,
            is_unfinished: false,
            needs_check: state != STATE_CLEAN,
            needs_replay: features & NEEDS_RECOVERY != 0,
            mounted_at,
            is_half_grown: growth_marker::is_in(start, mounted_at),
            reserved_bytes: bytes.saturating_add(spare_groups.saturating_mul(field(0x20, 4)? * block_size)),
        })
    }
}

fn append_byte(number: u64, byte: &u8) -> u64 {
    number << 8 | u64::from(*byte)
}

/// Whether both ends of the device are all zeros.
pub fn is_blank(device: &Device) -> Result<bool> {
    step(format_args!("checking that {device} is blank"));
    let size = device.size()?;
    let edge = EDGE_BYTES.min(size);
    // In pieces, since many stagings do this at once. The device stays open, and so keeps its read-ahead.
    let _open = device.open()?;
    let pieces = [0, size - edge]
        .into_iter()
        .flat_map(|start| (0..edge).step_by(PIECE_BYTES as usize).map(move |at| (start + at, edge - at)));
    for (offset, left) in pieces {
        let bytes = device.read(offset, left.min(PIECE_BYTES) as usize)?;
        if bytes != vec![0; bytes.len()] {
            return Ok(false);
        }
    }
    Ok(size > 0)
}

/// What blkid takes the contents for. It also finds nothing on a device that it cannot read,
/// so `None` alone proves nothing.
pub fn signature(device: &Device) -> Result<Option<String>> {
    let probe =
        Program::new("blkid").args(["-p", "-o", "value", "-s", "TYPE", "-s", "PTTYPE"]).arg(device.path()).finish()?;
    match probe.status.code() {
        Some(0) => Ok(Some(probe.output)),
        Some(2) if probe.output.is_empty() => Ok(None),
        Some(8) => Ok(Some("several signatures".to_owned())),
        _ => bail!(Internal, "blkid failed on {device} ({}): {}", probe.status, probe.output),
    }
}
