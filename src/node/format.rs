//! The one place that may run mkfs or make a LUKS header, and only on proof that the volume has never held data.
//!
//! The record goes from blank to formatting before mkfs, and to used before the first mount.

use secrecy::SecretString;

use super::source::Source;
use crate::ceph::{Features, Header};
use crate::error::{Result, bail, ensure, error};
use crate::host::Device;
use crate::host::filesystem::{self, Filesystem, Superblock};
use crate::host::luks::{self, Origin};
use crate::volume::Contents;

/// Returns the device's filesystem, after making it if the volume is new. With `may_format`,
/// the caller must be the image's only user.
pub fn ensure_filesystem(
    source: &mut Source,
    device: &Device,
    wanted: Option<Filesystem>,
    may_format: bool,
) -> Result<Superblock> {
    let unfinished = source.stored.contents() == Some(Contents::Formatting);
    // Whatever the record says, a filesystem that somebody has mounted may hold their files.
    let found = Superblock::read(device)?.filter(|found| !unfinished || found.was_mounted);
    let superblock = match found {
        Some(found) => found,
        None => {
            if source.encryption.is_some() {
                prove_unused_inside(source, device)
            } else {
                prove_unused(source, device)
            }?;
            ensure!(may_format, Precondition, "{} has no filesystem yet; stage it for writing first", source.stored);
            format(source, device, wanted.unwrap_or_default())?
        }
    };
    if let Some(wanted) = wanted.filter(|&wanted| wanted != superblock.filesystem) {
        bail!(
            Precondition,
            "{} holds {}, not {wanted}; change the volume's fsType",
            source.stored,
            superblock.filesystem
        );
    }
    source.stored.set_contents(Contents::Used)?;
    Ok(superblock)
}

/// Gives the device a LUKS header, unless it has one with a key.
pub fn ensure_header(source: &mut Source, device: &Device, passphrase: &SecretString, origin: Origin) -> Result<()> {
    match luks::Header::read(device)? {
        Some(header) if header.has_keys => return Ok(()),
        Some(_) => prove_unused_inside(source, device)?,
        None => {
            let is_used = source.stored.contents() == Some(Contents::Used);
            ensure!(
                !is_used,
                Precondition,
                "{} has held data and has lost its LUKS header; restore a snapshot",
                source.stored
            );
            prove_unused(source, device)?;
        }
    }
    ensure!(
        !device.is_read_only()?,
        Precondition,
        "{} has no LUKS header yet; stage it for writing first",
        source.stored
    );
    source.stored.set_contents(Contents::Formatting)?;
    let cipher = source.options.encryption.as_ref().map(|options| options.cipher).unwrap_or_default();
    luks::format(device, cipher, passphrase, origin)
}

/// Decrypted, an unwritten device reads as noise, so only the record and the image can tell.
fn prove_unused_inside(source: &Source, device: &Device) -> Result<()> {
    let header = luks::Header::read(&luks::backing_of(device.clone())?)?;
    let proven = match (source.stored.contents(), header) {
        (Some(Contents::Used), _) | (_, None) => false,
        (Some(Contents::Formatting), _) => true,
        (_, Some(header)) => !source.has_data_from(header.data_offset)?,
    };
    ensure!(
        proven,
        Precondition,
        "{} has held data, so it will not be formatted, and it has no key or no ext4 or xfs inside; snapshot it and repair it by hand",
        source.stored
    );
    Ok(())
}

fn prove_unused(source: &Source, device: &Device) -> Result<()> {
    let signature = filesystem::signature(device)?;
    let proven = match source.stored.contents() {
        Some(Contents::Used) => false,
        Some(Contents::Formatting) => signature.as_deref().is_none_or(|name| name.starts_with("ext") || name == "xfs"),
        Some(Contents::Blank) => {
            signature.is_none()
                && filesystem::is_blank(device)?
                && !(is_quick_to_scan(&source.stored.header) && source.has_data()?)
        }
        Some(Contents::Unknown) | None => signature.is_none() && filesystem::is_blank(device)? && !source.has_data()?,
    };
    ensure!(
        proven,
        Precondition,
        "{} has held data, so it will not be formatted, and it shows {} where ext4 or xfs should be; \
         snapshot it and repair it by hand, or use it as a raw block volume",
        source.stored,
        signature.as_deref().unwrap_or("no signature")
    );
    Ok(())
}

/// The record is proof enough. A scan also catches what was written behind the driver's back,
/// but without fast-diff it asks for every object.
fn is_quick_to_scan(header: &Header) -> bool {
    const MAX_OBJECTS: u64 = 32_768;
    header.features.contains(Features::FAST_DIFF) || header.size / header.object_size <= MAX_OBJECTS
}

fn format(source: &mut Source, device: &Device, filesystem: Filesystem) -> Result<Superblock> {
    source.options.mkfs.check(filesystem)?;
    let minimum = filesystem.minimum_bytes();
    ensure!(device.size()? >= minimum, Precondition, "{filesystem} needs at least {minimum} bytes; expand the volume");
    source.stored.set_contents(Contents::Formatting)?;
    if let Err(error) = filesystem::mkfs(device, filesystem, &source.options.mkfs) {
        // Left as it is, the record would allow a format over whatever is put there later.
        if !source.has_data()? {
            source.stored.set_contents(Contents::Blank)?;
        }
        return Err(error);
    }
    tracing::info!("formatted {} as {filesystem}", source.stored);
    Superblock::read(device)?.ok_or_else(|| error!(Internal, "mkfs left no filesystem on {device}; check mkfsOptions"))
}
