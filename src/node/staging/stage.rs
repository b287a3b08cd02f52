//! NodeStageVolume. With the staging directory locked, in this order:
//!
//! 1. Map the image, in turn with other nodes, and note this node's client on it. Then read the record again.
//!    A delete marks the record and then looks for users, so one of the two always sees the other.
//! 2. If it is encrypted, write a LUKS header on a new volume, and unlock it.
//! 3. Format it if it is provably new.
//! 4. Record that it is used. That comes before the mount, so no volume that a workload has seen can pass for new.
//! 5. Have the kernel replay the journal, check the filesystem, and mount it. With fscrypt, it is unlocked at a scratch
//!    path first. From here on a retry needs no Ceph.
//! 6. Grow the filesystem to the image. A failure shows in the volume's condition.
//!
//! A retry undoes what a killed call left short of the mount, and starts over. A volume that is mounted already must also
//! work: see `readiness.rs`.

use std::slice;

use super::source::Source;
use super::staging_dir::StagingDir;
use super::{readiness, restage};
use crate::cephcsi::AllowedAccounts;
use crate::config::Secrets;
use crate::error::{Kind, Result, bail, ensure, error};
use crate::host::Device;
use crate::host::filesystem::Filesystem;
use crate::host::luks::{self, Opened};
use crate::host::mount::{self, MountOptions, MountTable, Mounted};
use crate::node::Node;
use crate::node::device::attach::{Attacher, Use};
use crate::node::device::client_notes::{self, remove_after_unmap};
use crate::node::device::unlock::Keyring;
use crate::node::expand::grow_and_remember;
use crate::node::filesystem::format::format_if_new;
use crate::node::filesystem::fsck::{prepare_for_writing, replay_journal};
use crate::node::handle::Handle;
use crate::node::path::{MountPoint, NodePath};
use crate::node::periodic::limits;
use crate::node::volume_mount::VolumeMount;
use crate::params::{Access, AccessMode, AccessType, Capability, Context};
use crate::store::Publication;
use crate::store::locks::JournalReplayLock;
use crate::store::migration::cutover;

pub struct StageRequest {
    pub handle: Handle,
    pub staging: NodePath,
    pub capability: Capability,
    pub context: Context,
    pub secrets: Secrets,
    pub publication: Publication,
    pub accounts: AllowedAccounts,
}

pub fn stage_volume(node: &Node, request: &StageRequest) -> Result<()> {
    let staging_dir = StagingDir::open(&request.staging, &request.handle)?;
    ensure!(
        staging_dir.exists(),
        Precondition,
        "the staging path {} does not exist; the caller must create it",
        request.staging
    );
    MountPoint::remove(&staging_dir.scratch())?;
    if let Some(staged) = staging_dir.staged(&MountTable::read()?)? {
        check_same(node, &staging_dir, &staged, request)?;
        restage::ensure_working_for_stage(node, &staging_dir, request)?;
        grow(node, &staging_dir);
    } else {
        // Workloads may still be using a device that has lost its staging mount.
        if let Some(lost) = readiness::replace_dead_daemon(node, &staging_dir, &request.secrets)? {
            return Err(lost);
        }
        stage_unmounted(node, &staging_dir, request)?;
        // The new mount shares the filesystem of those workloads, which may have stopped working.
        if is_published(&staging_dir)? {
            restage::ensure_working_for_stage(node, &staging_dir, request)?;
        }
    }
    node.stage_secrets.remember(&request.handle, &request.secrets);
    Ok(())
}

fn is_published(staging_dir: &StagingDir) -> Result<bool> {
    let table = MountTable::read()?;
    let Some(staged) = staging_dir.staged(&table)? else { return Ok(false) };
    Ok(!staged.publications(&table)?.is_empty())
}

/// Steps 1 to 6.
pub fn stage_unmounted(node: &Node, staging_dir: &StagingDir, request: &StageRequest) -> Result<()> {
    let Err(error) = Attempt::begin(node, staging_dir, request).and_then(|attempt| attempt.run(&request.capability))
    else {
        grow(node, staging_dir);
        return Ok(());
    };
    // After most errors no unstage follows, so nothing may stay mapped.
    match staging_dir.clear() {
        Ok(()) => {
            if error.kind() != Kind::Unavailable {
                remove_after_unmap(node, &request.handle);
            }
            Err(error)
        }
        Err(cause) => {
            tracing::warn!("cannot undo the staging: {cause}");
            Err(error.after_write())
        }
    }
}

/// One try to stage a volume that is not mounted.
struct Attempt<'a> {
    node: &'a Node,
    staging_dir: &'a StagingDir,
    attacher: Attacher<'a>,
    source: Source,
}

impl<'a> Attempt<'a> {
    /// Finds the image, and chooses its mounter.
    fn begin(node: &'a Node, staging_dir: &'a StagingDir, request: &StageRequest) -> Result<Self> {
        let mut source = Source::find(&node.backend, &request.handle, &request.context, &request.secrets)?;
        if cutover::await_cutover(&source.image)? {
            source = Source::find(&node.backend, &request.handle, &request.context, &request.secrets)?;
        }
        request.accounts.ensure_as_strict_as(&source.image)?;
        source.access = (!request.capability.is_read_only()).then(|| Access::of(slice::from_ref(&request.capability)));
        // Only speed depends on it, so it must not keep a workload from its data.
        let nearby = node.location.crush_location(&source.session.access.cluster);
        if let Err(error) = nearby.and_then(|location| source.options.map.read_near(&location)) {
            tracing::warn!("staging without read affinity: {error}");
        }
        node.limits.remember(&request.handle, &source.session.access.credentials);
        source.publication = request.publication.clone();
        node.staged_images.expect(&request.handle, &source.session, &source.image);
        Ok(Self { node, staging_dir, attacher: Attacher::new(staging_dir, &mut source, node)?, source })
    }

    fn run(mut self, capability: &Capability) -> Result<()> {
        let usage = match capability.mode {
            _ if capability.is_read_only() || self.attacher.is_forced_read_only(&self.source) => Use::ReadOnly,
            AccessMode::Shared => Use::Shared,
            _ => Use::Alone,
        };
        let is_ext4 = matches!(capability.access, AccessType::Mount { filesystem: None | Some(Filesystem::Ext4), .. });
        ensure!(
            is_ext4 || !self.source.has_fscrypt(),
            Precondition,
            "{} has fscrypt, which needs ext4",
            self.source.image
        );
        match &capability.access {
            AccessType::Block => self.bind_device(usage),
            AccessType::Mount { filesystem, options } if usage == Use::ReadOnly => {
                self.mount_for_reading(*filesystem, &options.read_only())
            }
            AccessType::Mount { filesystem, options } => {
                self.mount_filesystem(*filesystem, Use::Alone, options).map(drop)
            }
        }
    }

    /// Steps 1 and 2. Returns the device that workloads are to use.
    fn open_device(&mut self, usage: Use) -> Result<Device> {
        let mapping = self.attacher.attach(&mut self.source, usage)?;
        let device =
            if self.source.has_luks() { self.decrypt(&mapping.device, usage)? } else { mapping.device.clone() };
        limits::apply(&self.source.image, &mapping)?;
        Ok(device)
    }

    fn decrypt(&mut self, mapped: &Device, usage: Use) -> Result<Device> {
        let header = luks::Header::read(mapped)?;
        // Each node would replay the other's journal.
        let is_wanted = self.source.options.encryption.as_ref().is_some_and(|it| it.cipher.integrity.is_some());
        let is_unsafe = usage == Use::Shared && header.map_or(is_wanted, |header| header.has_integrity);
        ensure!(!is_unsafe, Precondition, "{} has dm-integrity, so only one node may write", self.source.image);
        match Opened::on(mapped)? {
            Some(opened) if header.is_some_and(|header| header.has_keys) => return Ok(opened.device),
            unfinished => unfinished.map_or(Ok(()), |opened| opened.close(false))?,
        }
        let (keyring, label) = (self.keyring()?, self.staging_dir.label(false));
        keyring.write_header_if_new(self.attacher.node, &mut self.source, mapped, &label)?;
        let (key, decrypted) = keyring.unlock(&self.source, mapped, &label)?;
        keyring.record_working_key(&mut self.source, key)?;
        Ok(decrypted)
    }

    fn keyring(&self) -> Result<Keyring> {
        Keyring::of(&self.node.backend, &self.source)?
            .ok_or_else(|| error!(Internal, "{} has no keys", self.source.image))
    }

    fn bind_device(&mut self, usage: Use) -> Result<()> {
        let device = self.open_device(usage)?;
        self.source.note_use()?;
        MountPoint::File.create(&self.staging_dir.entry)?;
        mount::bind(&device.path(), &self.staging_dir.entry)
    }

    fn mount_filesystem(&mut self, wanted: Option<Filesystem>, usage: Use, options: &MountOptions) -> Result<Mounted> {
        let device = self.open_device(usage)?;
        let writes = !options.is_read_only();
        let superblock = format_if_new(&mut self.source, &device, wanted, writes)?;
        self.source.note_use()?;
        if writes && !device.is_claimed() {
            prepare_for_writing(self.staging_dir, &self.source.image, &device, &superblock)?;
        }
        MountPoint::Directory.create(&self.staging_dir.entry)?;
        if self.source.has_fscrypt() {
            return self.mount_unlocked(&device, superblock.filesystem, options);
        }
        mount::mount(&device, &self.staging_dir.entry, superblock.filesystem, options)
    }

    /// So that a volume which counts as staged is never locked.
    fn mount_unlocked(&mut self, device: &Device, filesystem: Filesystem, options: &MountOptions) -> Result<Mounted> {
        let (keyring, scratch) = (self.keyring()?, self.staging_dir.scratch());
        MountPoint::Directory.create(&scratch)?;
        let mounted = mount::mount(device, &scratch, filesystem, options)?;
        if mounted == Mounted::Yes {
            let key = keyring.unlock_directory(&scratch, !options.is_read_only());
            let key = key.map_err(|error| error.about(&self.source.image))?;
            keyring.record_working_key(&mut self.source, key)?;
            mount::bind(&scratch, &self.staging_dir.entry)?;
        }
        MountPoint::remove(&scratch).map(|()| mounted)
    }

    /// Skipping the journal of a filesystem that was not unmounted would hide files that were
    /// synced, so the first reader replays it on a writable device.
    fn mount_for_reading(&mut self, wanted: Option<Filesystem>, options: &MountOptions) -> Result<()> {
        if self.mount_filesystem(wanted, Use::ReadOnly, options)? == Mounted::Yes {
            return Ok(());
        }
        const REASON: &str = "the filesystem's journal must be replayed before it can be read";
        ensure!(
            !self.attacher.is_forced_read_only(&self.source),
            Precondition,
            "{REASON}, which the read-only map option forbids"
        );
        self.clear()?;
        // Readers that start together take turns, and all but the first find it done.
        let _journal_replay_lock = JournalReplayLock::take(&self.source.image.pool, &self.source.image.image_id)?;
        if self.mount_filesystem(wanted, Use::ReadOnly, options)? == Mounted::Yes {
            return Ok(());
        }
        self.clear()?;
        self.replay_as_writer(wanted).map_err(|error| error.about(REASON))?;
        self.clear()?;
        ensure!(
            self.mount_filesystem(wanted, Use::ReadOnly, options)? == Mounted::Yes,
            Busy,
            "{REASON}, and another node has just written to it"
        );
        Ok(())
    }

    /// The mount is writable, because Linux 6.1 fails to replay the fast commits of ext4 in a read-only mount.
    fn replay_as_writer(&mut self, wanted: Option<Filesystem>) -> Result<()> {
        let device = self.open_device(Use::Alone)?;
        let superblock = format_if_new(&mut self.source, &device, wanted, false)?;
        replay_journal(self.staging_dir, &device, superblock.filesystem)
    }

    /// Takes the notes back too, or the next writer would fence clients that have left.
    fn clear(&self) -> Result<()> {
        self.staging_dir.clear()?;
        client_notes::remove_stale(&self.source.image, self.attacher.node)
    }
}

fn check_same(node: &Node, staging_dir: &StagingDir, staged: &VolumeMount, request: &StageRequest) -> Result<()> {
    let is_forced = || {
        let mut source = Source::find(&node.backend, &request.handle, &request.context, &request.secrets)?;
        Attacher::new(staging_dir, &mut source, node).map(|attacher| attacher.is_forced_read_only(&source))
    };
    // A workload's read-only flag does not change how the volume is staged.
    let is_read_only =
        staged.is_read_only()? && !(staged.mount.is_raw_block() && staged.device.has_read_only_flag()?);
    let direction = match (is_read_only, request.capability.is_read_only()) {
        (false, true) => Some("for writing".to_owned()),
        (true, false) if !is_forced()? => Some("read-only".to_owned()),
        _ => None,
    };
    if let Some(how) = staged.differs_from(&request.capability.access).or(direction) {
        bail!(Conflict, "the volume is already staged here {how}; unstage it first");
    }
    Ok(())
}

/// A filesystem that will not grow must still give access to its files.
fn grow(node: &Node, staging_dir: &StagingDir) {
    let staged = MountTable::read().and_then(|table| staging_dir.staged(&table));
    let grown =
        staged.and_then(|staged| staged.map_or(Ok(()), |staged| grow_and_remember(node, &staging_dir.handle, &staged)));
    if let Err(error) = grown {
        tracing::warn!("the filesystem stays smaller than its volume: {error}");
    }
}
