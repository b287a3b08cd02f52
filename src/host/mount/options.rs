//! Users' mount flags, split into the kernel's flag bits and the filesystem's own options.

use rustix::mount::MountFlags;

use crate::error::{Result, ensure};

/// The kernel silently cuts the filesystem's options at one page.
const MAX_DATA_BYTES: usize = 4000;

const I_VERSION: MountFlags = MountFlags::from_bits_retain(1 << 23);
const ATIME: MountFlags = MountFlags::NOATIME.union(MountFlags::RELATIME).union(MountFlags::STRICTATIME);

/// The flags that each bind mount can have for itself.
const PER_MOUNT: MountFlags = ATIME
    .union(MountFlags::RDONLY)
    .union(MountFlags::NOSUID)
    .union(MountFlags::NODEV)
    .union(MountFlags::NOEXEC)
    .union(MountFlags::NODIRATIME)
    .union(MountFlags::NOSYMFOLLOW);

/// The word that sets a flag, the word that clears it, and the flag.
const FLAGS: [(&str, &str, MountFlags); 14] = [
    ("ro", "rw", MountFlags::RDONLY),
    ("nosuid", "suid", MountFlags::NOSUID),
    ("nodev", "dev", MountFlags::NODEV),
    ("noexec", "exec", MountFlags::NOEXEC),
    ("sync", "async", MountFlags::SYNCHRONOUS),
    ("dirsync", "nodirsync", MountFlags::DIRSYNC),
    ("noatime", "atime", MountFlags::NOATIME),
    ("relatime", "norelatime", MountFlags::RELATIME),
    ("strictatime", "nostrictatime", MountFlags::STRICTATIME),
    ("nodiratime", "diratime", MountFlags::NODIRATIME),
    ("lazytime", "nolazytime", MountFlags::LAZYTIME),
    ("nosymfollow", "symfollow", MountFlags::NOSYMFOLLOW),
    ("iversion", "noiversion", I_VERSION),
    ("silent", "loud", MountFlags::SILENT),
];

/// These speak to fstab's readers, and ask nothing of a mount that is being made.
const FSTAB_ONLY: [&str; 6] = ["defaults", "_netdev", "nofail", "auto", "noauto", "nouser"];

const OTHER_OPERATIONS: [&str; 13] = [
    "bind",
    "rbind",
    "move",
    "remount",
    "loop",
    "shared",
    "rshared",
    "slave",
    "rslave",
    "private",
    "rprivate",
    "unbindable",
    "runbindable",
];

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct MountOptions {
    set: MountFlags,
    cleared: MountFlags,
    data: Vec<String>,
}

impl Default for MountOptions {
    fn default() -> Self {
        Self { set: MountFlags::empty(), cleared: MountFlags::empty(), data: Vec::new() }
    }
}

impl MountOptions {
    /// Each item is one option or a comma-separated list. Commas inside double quotes stay.
    pub fn parse(items: &[impl AsRef<str>]) -> Result<Self> {
        let mut options = Self::default();
        for item in items.iter().map(|item| item.as_ref().trim()) {
            ensure!(
                item.matches('"').count() % 2 == 0,
                Invalid,
                "mount flag {:?} has an unclosed quote",
                name_of(item)
            );
            ensure!(
                !item.contains(char::is_control),
                Invalid,
                "mount flag {:?} has a control character",
                name_of(item)
            );
            split(item).try_for_each(|option| options.add(option))?;
        }
        ensure!(
            options.data.join(",").len() <= MAX_DATA_BYTES,
            Invalid,
            "mount flags must not exceed {MAX_DATA_BYTES} bytes"
        );
        Ok(options)
    }

    /// From a line of the mount table, where a flag that is not shown is off.
    pub(super) fn shown(text: &str) -> Self {
        let mut options = Self::parse(&[text]).unwrap_or_default();
        if !options.set.intersects(ATIME) {
            options.set |= MountFlags::STRICTATIME;
        }
        options
    }

    fn add(&mut self, option: &str) -> Result<()> {
        ensure!(
            !OTHER_OPERATIONS.contains(&option) && !option.starts_with("X-"),
            Invalid,
            "mount flag {:?} would change the kind of mount; remove it",
            name_of(option)
        );
        if let Some(&(sets, _, flag)) = FLAGS.iter().find(|(sets, clears, _)| option == *sets || option == *clears) {
            let on = option == sets;
            let displaced = if on && ATIME.contains(flag) { ATIME } else { flag };
            self.set -= displaced;
            self.cleared |= displaced;
            self.set.set(flag, on);
        } else if !FSTAB_ONLY.contains(&option) && !option.starts_with("x-") {
            self.data.push(option.to_owned());
        }
        Ok(())
    }

    pub fn read_only(&self) -> Self {
        Self { set: self.set | MountFlags::RDONLY, ..self.clone() }
    }

    pub fn is_read_only(&self) -> bool {
        self.set.contains(MountFlags::RDONLY)
    }

    /// Whether the filesystem's own options include this one.
    pub fn has(&self, name: &str) -> bool {
        self.data.iter().any(|option| name_of(option) == name)
    }

    /// What these options ask for that only the first mount of a filesystem can give, and `present` lacks.
    pub fn missing_from(&self, present: &Self) -> Option<&'static str> {
        let lacks = |flag| self.set.contains(flag) && !present.set.contains(flag);
        let wishes = [
            (lacks(MountFlags::SYNCHRONOUS), "the flag sync"),
            (lacks(MountFlags::DIRSYNC), "the flag dirsync"),
            (self.has("context") && !present.has("context"), "an SELinux context"),
        ];
        wishes.into_iter().find_map(|(is_missing, wish)| is_missing.then_some(wish))
    }

    /// The flags for a bind mount of `source` with these options. It never gains write access.
    pub fn bind_flags(&self, source: &Self) -> MountFlags {
        let inherited = source.set - (self.cleared - MountFlags::RDONLY);
        let mut flags = (inherited | self.set) & PER_MOUNT;
        if !flags.intersects(ATIME) {
            flags |= MountFlags::RELATIME;
        }
        flags
    }

    /// The flags that this mount has for itself.
    pub fn own_flags(&self) -> MountFlags {
        Self::default().bind_flags(self)
    }

    pub(super) fn flags(&self) -> MountFlags {
        self.set
    }

    pub(super) fn data(&self, default: &str) -> String {
        let default = (!self.has(name_of(default))).then_some(default);
        default.into_iter().chain(self.data.iter().map(String::as_str)).collect::<Vec<_>>().join(",")
    }

    /// Without the values, which CSI allows to be confidential.
    pub(super) fn names(&self) -> String {
        format!("{:?}", self.data.iter().map(|option| name_of(option)).collect::<Vec<_>>())
    }
}

fn name_of(option: &str) -> &str {
    option.split_once('=').map_or(option, |(name, _)| name)
}

fn split(list: &str) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    let is_separator = move |c| {
        quoted ^= c == '"';
        c == ',' && !quoted
    };
    list.split(is_separator).map(str::trim).filter(|option| !option.is_empty())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn parse(text: &str) -> MountOptions {
        MountOptions::parse(&[text]).unwrap()
    }

    #[test]
    fn flags_and_filesystem_options_are_told_apart() {
        let options = parse("defaults, ro,strictatime,noatime,discard,_netdev,rw,nosuid,errors=panic");
        assert_eq!(options.flags(), MountFlags::NOATIME | MountFlags::NOSUID);
        assert_eq!(options.data("errors=remount-ro"), "discard,errors=panic");
        assert_eq!(options.data("nouuid"), "nouuid,discard,errors=panic");
    }

    #[test]
    fn a_bind_mount_inherits_and_never_gains_write_access() {
        let source = MountOptions::shown("ro,nodev,nosuid,noatime");
        assert_eq!(parse("").bind_flags(&source), source.own_flags());
        let flags = parse("rw,suid,noexec,atime").bind_flags(&source);
        assert_eq!(flags, MountFlags::RDONLY | MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::RELATIME);
    }

    #[test]
    fn flags_that_change_the_operation_are_refused() {
        for text in ["bind", "noatime,remount", "X-mount.mkdir", "context=\"a,b", "a\0b", &"a".repeat(5000)] {
            assert!(MountOptions::parse(&[text]).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_quoted_value_stays_whole(value in "([a-z_:0-9]{1,8}|ro|bind|,){1,8}") {
            let context = format!("context=\"{value}\"");
            let options = parse(&format!("nodev,{context},discard"));
            prop_assert_eq!(options.flags(), MountFlags::NODEV);
            prop_assert_eq!(options.data, [context, "discard".to_owned()]);
        }

        #[test]
        fn accepted_options_hold_no_nul_or_open_quote(items in prop::collection::vec("[a-z,\"= \0]{0,12}", 0..4)) {
            if let Ok(options) = MountOptions::parse(&items) {
                prop_assert!(options.data.iter().all(|option| !option.contains('\0') && option.matches('"').count() % 2 == 0));
            }
        }
    }
}
