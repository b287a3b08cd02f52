//! The one place that may run mkfs, and only on proof that the volume has never held data.
//!
//! The record goes from blank to formatting before mkfs, and to used before the first mount.

use super::source::Source;
use crate::ceph::{Features, Header};
use crate::error::{Result, bail, ensure, error};
use crate::host::Device;
use crate::host::filesystem::{self, Filesystem, Superblock};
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
            prove_unused(source, device)?;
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
