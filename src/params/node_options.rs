//! The parameters that say how a node maps, unlocks and formats a volume.

use super::encryption::{self, EncryptionOptions};
use super::{Strings, boolean, read, read_unless_empty};
use crate::error::Result;
use crate::host::filesystem::MkfsOptions;
use crate::host::mapping::{LogOptions, LogStrategy, MapOptions, Mounter, UnmapOptions};

/// The parsed parameters that a node needs to stage a volume.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct NodeOptions {
    pub mounter: Option<Mounter>,
    pub try_other_mounters: bool,
    pub map: MapOptions,
    pub unmap: UnmapOptions,
    pub mkfs: MkfsOptions,
    pub log: LogOptions,
    pub encryption: Option<EncryptionOptions>,
}

impl NodeOptions {
    pub fn parse(strings: &Strings) -> Result<Self> {
        Ok(Self {
            mounter: read_unless_empty(strings, "mounter", Mounter::parse)?,
            try_other_mounters: read_unless_empty(strings, "tryOtherMounters", boolean)?.unwrap_or(false),
            map: read(strings, "mapOptions", MapOptions::parse)?.unwrap_or_default(),
            unmap: read(strings, "unmapOptions", UnmapOptions::parse)?.unwrap_or_default(),
            mkfs: read(strings, "mkfsOptions", MkfsOptions::parse)?.unwrap_or_default(),
            encryption: encryption::parse(strings)?,
            log: LogOptions {
                directory: read_unless_empty(strings, "cephLogDir", LogOptions::parse_directory)?,
                strategy: read_unless_empty(strings, "cephLogStrategy", LogStrategy::parse)?,
            },
        })
    }
}
