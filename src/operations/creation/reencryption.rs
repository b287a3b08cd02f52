//! Gives a copy a LUKS header and a volume key of its own, so that the copier can re-encrypt the source's sectors.
//!
//! The header is written anew until the record notes some progress. From then on, the copy's own key opens it.

use super::create::Creation;
use crate::ceph::Image;
use crate::error::{Error, Result, error};
use crate::host::luks::{Cipher, Detached};
use crate::kms::Encryption;
use crate::operations::copier::Reencryption;
use crate::progress::step;
use crate::session::Session;
use crate::store::{Contents, VolumeImage, whole_luks_header};

pub enum Readiness {
    Ready(Box<Reencryption>),
    /// The source has never been staged. The copy gets its header at its own first staging.
    NothingToCopy,
    Refused(Error),
}

/// Opens the LUKS header of the source, and writes or opens the header of the copy.
pub fn prepare_reencryption(
    creation: &Creation<'_>,
    (session, source, keys): (&Session, &Image, &Encryption),
    (copy, target): (&VolumeImage, &Image),
) -> Result<Readiness> {
    step(format_args!("opening the LUKS headers of {copy} and its source"));
    let (backend, record) = (&creation.controller.backend, copy.own_record()?);
    let Some(original) = whole_luks_header(source)? else {
        let has_lost_it =
            record.contents == Contents::Used || (record.contents == Contents::Unknown && source.has_data(true)?);
        let refusal = has_lost_it.then(|| error!(Precondition, "the source has lost its LUKS header"));
        return Ok(refusal.map_or(Readiness::NothingToCopy, Readiness::Refused));
    };
    if original.header.xts.is_none() || original.header.has_integrity {
        let refusal =
            error!(Invalid, "only a source in aes-xts-plain64 or serpent-xts-plain64 can get a new volume key");
        return Ok(Readiness::Refused(refusal));
    }
    let (of_source, mut from) = (backend.key_provider(session, keys)?, None);
    for key in keys.all_keys() {
        if let Some(passphrase) = from.is_none().then(|| of_source.fetch(key)).transpose()?.flatten() {
            from = original.sectors(&passphrase)?;
        }
    }
    let Some(from) = from else {
        return Ok(Readiness::Refused(error!(
            Precondition,
            "no key of the source opens the LUKS header that is being copied"
        )));
    };

    let keyless = || error!(Precondition, "{copy} has lost its key");
    let own = copy.encryption().ok_or_else(keyless)?;
    let provider = backend.key_provider(creation.session, own)?;
    let passphrase = provider.fetch(own.keys.first().ok_or_else(keyless)?)?.ok_or_else(keyless)?;
    let header = if record.copied.is_some() {
        whole_luks_header(target)?.ok_or_else(keyless)?
    } else {
        let of_class = creation.request.class.node.encryption.as_ref().map(|options| options.cipher);
        // The filesystem inside has been made for the source's sectors.
        let cipher = Cipher { sector_bytes: from.header.sector_bytes, ..of_class.unwrap_or_default() };
        let new = Detached::format(cipher, &passphrase, provider.origin())?;
        let used = new.bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
        target.write(0, &new.bytes[..used])?;
        target.flush()?;
        new
    };
    Ok(Readiness::Ready(Box::new(Reencryption { from, to: header.sectors(&passphrase)?.ok_or_else(keyless)? })))
}
