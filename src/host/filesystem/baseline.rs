//! The features of a new filesystem. They are fixed, whatever the version of its mkfs, so that every node can mount it.

use crate::host::kernel::Version;

/// After `none`, which drops what `mke2fs.conf` turns on.
pub const EXT4: &str = "-Onone,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg,sparse_super,\
                        large_file,huge_file,dir_nlink,extra_isize,metadata_csum";
pub const EXT3: &str = "-Onone,has_journal,ext_attr,resize_inode,dir_index,filetype,sparse_super,large_file";

/// With the first kernel that mounts each. All are on by default from xfsprogs 5.15.
const XFS: [(&str, Version); 8] = [
    ("crc", Version(3, 15)),
    ("projid32bit", Version(3, 15)),
    ("ftype", Version(3, 15)),
    ("finobt", Version(3, 16)),
    ("sparse", Version(4, 8)),
    ("reflink", Version(4, 16)),
    ("bigtime", Version(5, 10)),
    ("inobtcount", Version(5, 10)),
];

/// mkfs.xfs has no word for "nothing else", and refuses one that it does not know. So every other switch that its `usage`
/// lists for metadata, inodes and names is turned off, unless `own` sets or needs it. An older kernel gets what it can mount.
pub fn xfs(usage: &str, own: &[String], kernel: Version) -> Vec<String> {
    let own: Vec<&str> = own
        .iter()
        .flat_map(|word| word.get(if word.starts_with('-') { 2.. } else { 0.. }))
        .flat_map(|list| list.split(','))
        .collect();
    let is_named = |name: &str| own.iter().any(|setting| setting.split('=').next() == Some(name));
    let is_left = |name: &str| {
        is_named(name)
            || (name == "exchange" && (is_named("metadir") || is_named("parent")))
            || XFS.iter().any(|(known, since)| *known == name && kernel >= *since)
    };
    let mut arguments = Vec::new();
    for (option, list) in usage.split("[-").filter_map(|section| section.split_once(' ')) {
        let switches = list.split([',', ' ', ']']).filter_map(|word| word.strip_suffix("=0|1"));
        let others = switches.filter(|name| matches!(option, "m" | "i" | "n") && !is_left(name));
        arguments.extend(others.map(|name| format!("-{option}{name}=0")));
    }
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_feature_of_a_later_mkfs_is_off_unless_it_is_asked_for() {
        let usage = "[-m crc=0|1,uuid=xxx, bigtime=0|1,later=0|1] [-i attr=0|1|2, exchange=0|1] [-l lazy-count=0|1] [-n parent=0|1]]";
        let arguments = |own: &str, kernel| {
            xfs(usage, &own.split_whitespace().map(str::to_owned).collect::<Vec<_>>(), kernel).join(" ")
        };
        assert_eq!(arguments("", Version(7, 2)), "-mlater=0 -iexchange=0 -nparent=0");
        assert_eq!(arguments("-n size=4096,parent=1", Version(5, 4)), "-mbigtime=0 -mlater=0");
        assert_eq!(arguments("-L later-on -iexchange", Version(7, 2)), "-mlater=0 -nparent=0");
    }
}
