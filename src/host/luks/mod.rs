//! LUKS and dm-crypt, through `cryptsetup`. Passphrases reach it as a file in memory.

mod cipher;
mod detached;
mod header;

use secrecy::{ExposeSecret, SecretString};

use super::holders::holders_of;
use super::mapping::Label;
use super::program::Program;
use super::{Device, with_key_memory};
use crate::error::{Result, bail, ensure, error};
use crate::fail_point;
use crate::progress::step;
pub use cipher::Cipher;
pub use detached::{Detached, Sectors};
pub use header::Header;

const INPUT: &str = "/proc/self/fd/0";
const ARGON2_BYTES: u64 = 32 << 20;
/// What the program takes besides.
const PROCESS_BYTES: u64 = 16 << 20;
const WRONG_PASSPHRASE: i32 = 2;
/// Starts the names of the devices that ceph-csi opens.
const INHERITED_PREFIX: &str = "luks-rbd-";
/// Ends the name of the dm-integrity device that cryptsetup puts under a dm-crypt one.
const INTEGRITY_SUFFIX: &str = "_dif";

#[derive(Clone, Copy)]
pub enum Origin {
    /// Too many random bits to guess, so a costly derivation would add nothing.
    Generated,
    Chosen,
}

impl Origin {
    /// Fixed costs, since cryptsetup would size them by the machine and not by the container.
    fn arguments(self, has_argon2: bool) -> &'static [&'static str] {
        match self {
            Self::Generated => &["--pbkdf=pbkdf2", "--pbkdf-force-iterations=1000"],
            Self::Chosen if !has_argon2 => &["--pbkdf=pbkdf2", "--pbkdf-force-iterations=1000000"],
            Self::Chosen => {
                &["--pbkdf=argon2id", "--pbkdf-memory=32768", "--pbkdf-parallel=1", "--pbkdf-force-iterations=8"]
            }
        }
    }
}

fn cryptsetup(verb: &str) -> Program {
    // A container cannot wait for the host's udev.
    Program::new("cryptsetup").env("DM_DISABLE_UDEV", "1").args([verb, "--batch-mode"])
}

/// False if the passphrase is in no slot.
fn run_with_key(program: Program, input: &[u8], memory_bytes: u64) -> Result<bool> {
    output_with_key(program, input, memory_bytes).map(|output| output.is_some())
}

fn output_with_key(program: Program, input: &[u8], memory_bytes: u64) -> Result<Option<String>> {
    let program = program.args(["--key-file", INPUT]).secret_input(input)?;
    let finished = with_key_memory(memory_bytes.saturating_add(PROCESS_BYTES), || program.finish())?;
    match finished.status.code() {
        Some(0) => Ok(Some(finished.output)),
        Some(WRONG_PASSPHRASE) => Ok(None),
        // A dump that was cut short has the volume key after this.
        _ => bail!(
            Internal,
            "cryptsetup failed ({}): {}",
            finished.status,
            finished.output.split("MK dump").next().unwrap_or_default()
        ),
    }
}

fn format_program(cipher: Cipher, origin: Origin) -> Program {
    cryptsetup("luksFormat")
        .args(["--type=luks2", "--hash=sha256", "--offset=32768", "--luks2-keyslots-size=2m", "--use-urandom"])
        .args(cipher.arguments())
        .args(origin.arguments(true))
}

/// Overwrites the start of the device, and with integrity all of it. Until that is done, the header counts as having no key.
pub fn format(device: &Device, label: &Label, cipher: Cipher, passphrase: &SecretString, origin: Origin) -> Result<()> {
    step(format_args!("making a LUKS header on {device}"));
    close_remains(device)?;
    let mut program = format_program(cipher, origin);
    if cipher.integrity.is_some() {
        // Its own wipe would go through a device that nothing could recognise after a kill.
        program = program.args(["--integrity-no-wipe", "--subsystem", header::UNFINISHED]);
    }
    let is_made = run_with_key(program.arg(device.path()), passphrase.expose_secret().as_bytes(), ARGON2_BYTES)?;
    ensure!(is_made, Internal, "cryptsetup may not write to {device}");
    if cipher.integrity.is_some() {
        let opened = Luks::on(device)?.map(|luks| luks.open(label, passphrase)).transpose()?.flatten();
        let opened = opened.ok_or_else(|| error!(Internal, "the new header of {device} does not open"))?;
        fail_point::named("stage.wipe");
        step(format_args!("writing all of {device}, for its integrity tags"));
        opened.device.fill_with_zeros()?;
        opened.close(false)?;
        cryptsetup("config").arg("--subsystem=").arg(device.path()).run()?;
    }
    device.flush()
}

/// Removes the dm-integrity device that a killed cryptsetup has left without its dm-crypt.
pub fn close_remains(device: &Device) -> Result<()> {
    for holder in device.holders()? {
        if let Some(layer) = Opened::of(holder)?.filter(Opened::is_integrity)
            && layer.device.holders()?.is_empty()
        {
            layer.close(false)?;
        }
    }
    Ok(())
}

/// A device with a LUKS header.
pub struct Luks<'a> {
    device: &'a Device,
    pub header: Header,
}

impl<'a> Luks<'a> {
    pub fn on(device: &'a Device) -> Result<Option<Self>> {
        Ok(Header::read(device)?.map(|header| Self { device, header }))
    }

    /// `None` if the passphrase is wrong. Without the kernel's keyring, growth needs no passphrase.
    pub fn open(&self, label: &Label, passphrase: &SecretString) -> Result<Option<Opened>> {
        fail_point::named("stage.unlock");
        step(format_args!("unlocking {}", self.device));
        close_remains(self.device)?;
        let program = cryptsetup("open")
            .arg("--disable-keyring")
            .args((!self.header.has_integrity).then_some("--allow-discards"))
            .args(self.device.is_read_only()?.then_some("--readonly"))
            .arg(self.device.path())
            .arg(format!("{label}.{}", self.device.name()));
        if !self.try_key(program, passphrase)? {
            return Ok(None);
        }
        let opened = Opened::on(self.device)?
            .ok_or_else(|| error!(Internal, "{} was unlocked, but no device shows it", self.device))?;
        opened.device.await_node().map(|()| Some(opened))
    }

    pub fn accepts(&self, passphrase: &SecretString) -> Result<bool> {
        self.try_key(cryptsetup("open").arg("--test-passphrase").arg(self.device.path()), passphrase)
    }

    pub fn add_key(&self, present: &SecretString, new: &SecretString, origin: Origin) -> Result<()> {
        step(format_args!("adding a key to {}", self.device));

        let program = cryptsetup("luksAddKey")
            .args(origin.arguments(!self.header.is_version_1))
            .arg(self.device.path())
            .secret_argument(new.expose_secret().as_bytes())?;
        let is_added =
            run_with_key(program, present.expose_secret().as_bytes(), self.header.memory_bytes.max(ARGON2_BYTES))?;
        ensure!(is_added, Precondition, "the present key no longer opens {}", self.device);
        self.device.flush()
    }

    /// Clears every slot that has this passphrase, and no other. The caller vouches for another key.
    pub fn remove_key(&self, passphrase: &SecretString) -> Result<()> {
        step(format_args!("removing a key from {}", self.device));
        while self.try_key(cryptsetup("luksRemoveKey").arg(self.device.path()), passphrase)? {}
        self.device.flush()
    }

    fn try_key(&self, program: Program, passphrase: &SecretString) -> Result<bool> {
        run_with_key(program, passphrase.expose_secret().as_bytes(), self.header.memory_bytes)
    }
}

/// The dm-crypt device that a driver has put on a mapping. One that a workload has put there is its own.
pub struct Opened {
    pub device: Device,
    name: String,
}

impl Opened {
    fn of(device: Device) -> Result<Option<Self>> {
        let name = device
            .attribute("dm/name")?
            .filter(|name| name.starts_with(INHERITED_PREFIX) || Label::parse(name).is_some());
        Ok(name.map(|name| Self { device, name }))
    }

    fn is_integrity(&self) -> bool {
        self.name.ends_with(INTEGRITY_SUFFIX)
    }

    pub fn on(backing: &Device) -> Result<Option<Self>> {
        match backing.holders()?.into_iter().find_map(|holder| Self::of(holder).transpose()).transpose()? {
            Some(layer) if layer.is_integrity() => Self::on(&layer.device),
            found => Ok(found),
        }
    }

    /// Makes it follow the device below.
    pub fn resize(&self) -> Result<()> {
        step(format_args!("growing {}", self.device));
        cryptsetup("resize").arg(&self.name).run().map(drop)
    }

    /// With `force`, one that is in use goes when its last user has.
    pub fn close(&self, force: bool) -> Result<()> {
        step(format_args!("locking {}", self.device));
        let finished = cryptsetup("close").args(force.then_some("--deferred")).arg(&self.name).finish()?;
        ensure!(
            finished.status.success(),
            Precondition,
            "{} cannot be closed ({}); it is open by {}",
            self.device,
            finished.output,
            holders_of(&self.device)
        );
        Ok(())
    }
}

/// The device that holds the ciphertext of an [`Opened`] one. Any other is returned as it is.
pub fn backing_of(device: Device) -> Result<Device> {
    if !device.name().starts_with("dm-") || Opened::of(device.clone())?.is_none() {
        return Ok(device);
    }
    device.lower_devices()?.pop().map_or(Ok(device), backing_of)
}

/// The device that shows the plaintext, which is this one unless it has been opened.
pub fn front_of(device: &Device) -> Result<Device> {
    Ok(Opened::on(device)?.map_or_else(|| device.clone(), |opened| opened.device))
}
