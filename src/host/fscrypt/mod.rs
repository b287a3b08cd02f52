//! A directory that the kernel encrypts, laid out as ceph-csi and Google's `fscrypt` program have it.
//!
//! The files that hold its wrapped key are synced before the directory gets its policy. So whatever has no policy has
//! never had data, and is set up anew.

mod kernel;
mod metadata;
mod wrapping;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use prost::Message;
use secrecy::zeroize::Zeroizing;
use secrecy::{ExposeSecret, SecretString};

use self::kernel::KeyName;
use self::metadata::{Policy, Protector};
use super::luks::Origin;
use super::random;
use crate::error::{Context, Result, ensure, error};
use crate::fail_point;

const DATA: &str = "ceph-csi-encrypted";
const METADATA: &str = ".fscrypt";

/// The directory that workloads get.
pub struct Directory {
    root: PathBuf,
    file: File,
    key: KeyName,
}

impl Directory {
    /// `None` unless the filesystem that is mounted at `root` has been set up.
    pub fn find(root: &Path) -> Result<Option<Self>> {
        // In a plain volume, a workload may have put anything there.
        let file =
            match File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(root.join(DATA)) {
                Err(cause) if matches!(cause.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP)) => {
                    return Ok(None);
                }
                opened => opened.context("look for an encrypted directory")?,
            };
        Ok(kernel::policy_of(&file)?.map(|key| Self { root: root.to_owned(), file, key }))
    }

    /// Leaves it unlocked.
    pub fn set_up(root: &Path, passphrase: &SecretString, origin: Origin) -> Result<Self> {
        clear_unfinished(root)?;
        let (policy_key, protector_key) = (Zeroizing::new(random::<64>()?), Zeroizing::new(random::<32>()?));
        let protector = Protector::new(passphrase.expose_secret().as_bytes(), origin, &*protector_key)?;
        let key = kernel::add_key(&open(root)?, None, &*policy_key)?;
        let policy =
            Policy::new(&key.to_string(), &protector.descriptor, wrapping::wrap(&*protector_key, &*policy_key)?);
        let write = || {
            write_file(&root.join(METADATA).join("protectors"), &protector.descriptor, &protector.encode_to_vec())?;
            write_file(&root.join(METADATA).join("policies"), &policy.descriptor, &policy.encode_to_vec())?;
            fs::create_dir(root.join(DATA))?;
            fs::set_permissions(root.join(DATA), fs::Permissions::from_mode(0o755))
        };
        write().context("write fscrypt's files")?;
        sync(root)?;
        fail_point::named("stage.set_policy");
        let file = open(&root.join(DATA))?;
        kernel::set_policy(&file, &key)?;
        sync(root).map(|()| Self { root: root.to_owned(), file, key })
    }

    pub fn is_unlocked(&self) -> Result<bool> {
        kernel::has_key(&self.file, &self.key)
    }

    /// False if the passphrase is wrong. The key goes with the last mount.
    pub fn unlock(&self, passphrase: &SecretString) -> Result<bool> {
        let policy: Policy = self.read("policies", &self.key.to_string())?;
        for protected in &policy.keys {
            let protector: Protector = self.read("protectors", &protected.protector)?;
            let key = protector.open(passphrase.expose_secret().as_bytes())?.zip(protected.wrapped.as_ref());
            if let Some(key) = key.and_then(|(protector_key, wrapped)| wrapping::unwrap(&protector_key, wrapped)) {
                let added = kernel::add_key(&open(&self.root)?, Some(&self.key), &key)?;
                ensure!(added == self.key, Precondition, "{METADATA} holds another key than the directory's");
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Leads to this very directory for as long as it lives, whatever becomes of its name.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    fn read<T: Message + Default>(&self, folder: &str, descriptor: &str) -> Result<T> {
        let damaged =
            || error!(Precondition, "{METADATA}/{folder}/{descriptor:.40} is lost or damaged; restore a snapshot");
        ensure!(descriptor.chars().all(|c| c.is_ascii_hexdigit()), Precondition, "{}", damaged());
        match fs::read(self.root.join(METADATA).join(folder).join(descriptor)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Err(damaged()),
            read => T::decode(&*read.context("read fscrypt's files")?).map_err(|_| damaged()),
        }
    }
}

/// Removes what a killed set-up has left, and refuses a filesystem that has anything else.
fn clear_unfinished(root: &Path) -> Result<()> {
    let names = |path: &Path| match fs::read_dir(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => {
            entries.and_then(|all| all.map(|entry| Ok(entry?.file_name())).collect()).context("list the volume's files")
        }
    };
    let is_known = |name: &std::ffi::OsString| [DATA, METADATA, "lost+found"].iter().any(|known| name == known);
    // A repair puts a directory that has lost its name there, and its key must stay.
    let is_empty = names(&root.join(DATA))?.is_empty() && names(&root.join("lost+found"))?.is_empty();
    ensure!(
        is_empty && names(root)?.iter().all(is_known),
        Precondition,
        "the filesystem has files, and no encrypted directory {DATA}; snapshot it and repair it by hand"
    );
    for folder in ["protectors", "policies"].map(|folder| root.join(METADATA).join(folder)) {
        names(&folder)?
            .iter()
            .try_for_each(|name| fs::remove_file(folder.join(name)))
            .context("clear fscrypt's files")?;
    }
    match fs::remove_dir(root.join(DATA)) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.context("remove an unfinished directory"),
    }
}

fn open(path: &Path) -> Result<File> {
    File::open(path).context(format_args!("open {}", path.display()))
}

fn sync(root: &Path) -> Result<()> {
    rustix::fs::syncfs(open(root)?).context("sync the filesystem").map(|()| fail_point::passed())
}

fn write_file(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    File::options().write(true).create_new(true).mode(0o600).open(folder.join(name))?.write_all(bytes)
}
