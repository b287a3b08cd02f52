//! The features of a new filesystem. The features do not depend on the version of mkfs, so that every node can mount
//! the filesystem.

use crate::host::kernel::KernelVersion;

/// The mkfs argument that selects the features of ext4. `none` first turns off the features from `mke2fs.conf`.
pub const EXT4: &str = "-Onone,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg,sparse_super,\
                        large_file,huge_file,dir_nlink,extra_isize,metadata_csum";
pub const EXT3: &str = "-Onone,has_journal,ext_attr,resize_inode,dir_index,filetype,sparse_super,large_file";

/// The features of xfs, each with the first kernel that can mount it. All of these features are on by default since
/// xfsprogs 5.15.
const XFS: [(&str, KernelVersion); 8] = [
    ("crc", KernelVersion(3, 15)),
    ("projid32bit", KernelVersion(3, 15)),
    ("ftype", KernelVersion(3, 15)),
    ("finobt", KernelVersion(3, 16)),
    ("sparse", KernelVersion(4, 8)),
    ("reflink", KernelVersion(4, 16)),
    ("bigtime", KernelVersion(5, 10)),
    ("inobtcount", KernelVersion(5, 10)),
];

/// Returns the arguments for mkfs.xfs that turn off all features outside the baseline.
///
/// mkfs.xfs has no option for "no other features", and it refuses a feature that it does not know. So this function
/// turns off each other switch that the `usage` text lists for metadata, inodes and names, unless `user_options` set or
/// need the switch. Baseline features that `kernel` cannot mount are turned off too.
pub fn xfs(usage: &str, user_options: &[String], kernel: KernelVersion) -> Vec<String> {
    let user_settings = setting_names(user_options);
    let mut arguments = Vec::new();
    // A section of the usage text looks like `[-m crc=0|1,uuid=xxx]`.
    for section in usage.split("[-") {
        let Some((option @ ("m" | "i" | "n"), list)) = section.split_once(' ') else { continue };
        for word in list.split([',', ' ', ']']) {
            if let Some(feature) = word.strip_suffix("=0|1")
                && !is_xfs_feature_allowed(feature, &user_settings, kernel)
            {
                arguments.push(format!("-{option}{feature}=0"));
            }
        }
    }
    arguments
}

/// Returns the names of the settings in mkfs options, such as `size` and `parent` for `-nsize=4096,parent=1`.
fn setting_names(options: &[String]) -> Vec<&str> {
    let mut names = Vec::new();
    for word in options {
        let start = if word.starts_with('-') { 2 } else { 0 };
        let Some(list) = word.get(start..) else { continue };
        for setting in list.split(',') {
            names.push(setting.split('=').next().unwrap_or_default());
        }
    }
    names
}

fn is_xfs_feature_allowed(feature: &str, user_settings: &[&str], kernel: KernelVersion) -> bool {
    if user_settings.contains(&feature) {
        return true;
    }
    // The features metadir and parent need the feature exchange.
    if feature == "exchange" && (user_settings.contains(&"metadir") || user_settings.contains(&"parent")) {
        return true;
    }
    XFS.iter().any(|(name, first_kernel)| *name == feature && kernel >= *first_kernel)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_feature_of_a_newer_mkfs_xfs_is_off_unless_the_user_asks_for_it() {
        let usage = "[-m crc=0|1,uuid=xxx, bigtime=0|1,later=0|1] [-i attr=0|1|2, exchange=0|1] [-l lazy-count=0|1] [-n parent=0|1]]";
        let arguments = |own: &str, kernel| {
            xfs(usage, &own.split_whitespace().map(str::to_owned).collect::<Vec<_>>(), kernel).join(" ")
        };
        assert_eq!(arguments("", KernelVersion(7, 2)), "-mlater=0 -iexchange=0 -nparent=0");
        assert_eq!(arguments("-n size=4096,parent=1", KernelVersion(5, 4)), "-mbigtime=0 -mlater=0");
        assert_eq!(arguments("-L later-on -iexchange", KernelVersion(7, 2)), "-mlater=0 -nparent=0");
    }
}
