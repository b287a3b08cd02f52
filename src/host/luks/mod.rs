//! LUKS and dm-crypt, through `cryptsetup`. Passphrases reach it as a file in memory.

mod header;

use std::fs;

use secrecy::{ExposeSecret, SecretString};

use super::mapping::Label;
use super::program::Program;
use super::{Device, with_key_memory};
use crate::error::{Result, bail, ensure, error};
use crate::progress::step;
pub use header::Header;

const INPUT: &str = "/proc/self/fd/0";
const ARGON2_BYTES: u64 = 32 << 20;
/// What the program takes besides.
const PROCESS_BYTES: u64 = 16 << 20;
const WRONG_PASSPHRASE: i32 = 2;
/// Starts the names of the devices that ceph-csi opens.
const INHERITED_PREFIX: &str = "luks-rbd-";

/// In cryptsetup's spelling.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Cipher {
    pub name: &'static str,
    pub key_bits: &'static str,
    pub sector_bytes: &'static str,
}

impl Default for Cipher {
    fn default() -> Self {
        Self { name: "aes-xts-plain64", key_bits: "512", sector_bytes: "512" }
    }
}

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
    let program = program.args(["--key-file", INPUT]).secret_input(input)?;
    let finished = with_key_memory(memory_bytes.saturating_add(PROCESS_BYTES), || program.finish())?;
    match finished.status.code() {
        Some(0) => Ok(true),
        Some(WRONG_PASSPHRASE) => Ok(false),
        _ => bail!(Internal, "cryptsetup failed ({}): {}", finished.status, finished.output),
    }
}

/// Overwrites the start of the device.
pub fn format(device: &Device, cipher: Cipher, passphrase: &SecretString, origin: Origin) -> Result<()> {
    step(format_args!("making a LUKS header on {device}"));
    let program = cryptsetup("luksFormat")
        .args(["--type=luks2", "--hash=sha256", "--offset=32768", "--luks2-keyslots-size=2m", "--use-urandom"])
        .args(["--cipher", cipher.name, "--key-size", cipher.key_bits, "--sector-size", cipher.sector_bytes])
        .args(origin.arguments(true))
        .arg(device.path());
    ensure!(
        run_with_key(program, passphrase.expose_secret().as_bytes(), ARGON2_BYTES)?,
        Internal,
        "cryptsetup may not write to {device}"
    );
    device.flush()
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
        step(format_args!("unlocking {}", self.device));
        let program = cryptsetup("open")
            .args(["--disable-keyring", "--allow-discards"])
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

    pub fn on(backing: &Device) -> Result<Option<Self>> {
        neighbours(backing, "holders")?.into_iter().find_map(|holder| Self::of(holder).transpose()).transpose()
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
            "{} cannot be closed ({}); end the processes that use it",
            self.device,
            finished.output
        );
        Ok(())
    }
}

/// The device that holds the ciphertext of an [`Opened`] one. Any other is returned as it is.
pub fn backing_of(device: Device) -> Result<Device> {
    if !device.name().starts_with("dm-") || Opened::of(device.clone())?.is_none() {
        return Ok(device);
    }
    Ok(neighbours(&device, "slaves")?.pop().unwrap_or(device))
}

/// The device that shows the plaintext, which is this one unless it has been opened.
pub fn front_of(device: &Device) -> Result<Device> {
    Ok(Opened::on(device)?.map_or_else(|| device.clone(), |opened| opened.device))
}

fn neighbours(device: &Device, direction: &str) -> Result<Vec<Device>> {
    let entries = fs::read_dir(format!("/sys/block/{}/{direction}", device.name())).into_iter().flatten().flatten();
    entries.filter_map(|entry| Device::named(&entry.file_name().to_string_lossy()).transpose()).collect()
}
