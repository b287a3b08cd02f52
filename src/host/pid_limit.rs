//! The process limit of the driver's own cgroup. Every rbd-nbd daemon takes dozens of threads.

use std::fs;

use crate::error::{Context, Result, error};

/// `None` lifts the limit.
pub fn set(limit: Option<u64>) -> Result<()> {
    let groups = fs::read_to_string("/proc/self/cgroup").context("read /proc/self/cgroup")?;
    let file =
        limit_file(&groups).ok_or_else(|| error!(Internal, "the driver is in no cgroup that limits processes"))?;
    let value = limit.map_or_else(|| "max".to_owned(), |limit| limit.to_string());
    fs::write(&file, value).context(format_args!("write {file}"))
}

fn limit_file(groups: &str) -> Option<String> {
    let path_for = |controller| {
        groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then_some(path)
        })
    };
    let version_1 = path_for("pids").map(|path| format!("/sys/fs/cgroup/pids{path}/pids.max"));
    version_1.or_else(|| path_for("").map(|path| format!("/sys/fs/cgroup{path}/pids.max")))
}

#[cfg(test)]
mod tests {
    use super::limit_file;

    #[test]
    fn both_cgroup_versions_are_understood() {
        assert_eq!(limit_file("0::/pod/a\n").unwrap(), "/sys/fs/cgroup/pod/a/pids.max");
        assert_eq!(limit_file("3:cpu:/x\n2:pids:/pod\n0::/y\n").unwrap(), "/sys/fs/cgroup/pids/pod/pids.max");
        assert_eq!(limit_file("3:cpu:/x\n"), None);
    }
}
