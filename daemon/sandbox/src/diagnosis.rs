//! Finds out why a machine gives the daemon no usable namespaces. The kernel's error is the same
//! for most of the causes.

use std::path::Path;

const KINDS: [&str; 7] = ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"];

const UNKNOWN: &str = "cavvy needs unprivileged user namespaces: check that the limits in \
    /proc/sys/user are not used up, that the daemon is not in a chroot, and that no security \
    module forbids them";

const OTHERWISE: &str = "; or accept a weaker sandbox that needs no namespaces, with `isolation = \
    \"landlock\"` under [host] in the configuration, and run `cavvy shutdown`";

/// The cause that this machine shows, with its cure.
pub(crate) fn namespaces() -> String {
    let read = |path: &str| Some(std::fs::read_to_string(path).ok()?.trim_end().to_owned());
    let container = ["/.dockerenv", "/run/.containerenv", "/var/run/secrets/kubernetes.io"];
    explain(read, container.iter().any(|mark| Path::new(mark).exists())) + OTHERWISE
}

fn explain(read: impl Fn(&str) -> Option<String>, in_container: bool) -> String {
    let is = |sysctl: &str, value: &str| {
        read(&format!("/proc/sys/{}", sysctl.replace('.', "/"))).is_some_and(|found| found == value)
    };
    let set = |sysctl: &str, value: u32| {
        format!(
            "the sysctl {sysctl} is 0, and cavvy needs user namespaces: run `sudo sysctl \
             {sysctl}={value}`, and put the same in /etc/sysctl.d"
        )
    };
    let status = read("/proc/self/status").unwrap_or_default();
    let filtered = status.lines().any(|line| line == "Seccomp:\t2");
    let limits = KINDS.map(|kind| format!("user.max_{kind}_namespaces"));
    if let Some(limit) = limits.iter().find(|limit| is(limit, "0")) {
        set(limit, 15_000)
    } else if is("kernel.unprivileged_userns_clone", "0") {
        set("kernel.unprivileged_userns_clone", 1)
    } else if in_container {
        "the daemon is in a container whose profiles forbid user namespaces: in Docker pass \
         --security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt \
         systempaths=unconfined"
            .into()
    } else if is("kernel.apparmor_restrict_unprivileged_userns", "1") {
        let program = std::env::current_exe().unwrap_or_else(|_| "/usr/bin/cavvyd".into());
        format!(
            "AppArmor restricts user namespaces, as on Ubuntu 24.04: put `abi <abi/4.0>, profile \
             cavvyd {program:?} flags=(unconfined) {{ userns, }}` in /etc/apparmor.d/cavvyd, and \
             run `sudo apparmor_parser -r /etc/apparmor.d/cavvyd` and `cavvy shutdown`"
        )
    } else if filtered {
        "the daemon runs under a seccomp filter: drop RestrictNamespaces and SystemCallFilter from \
         its unit, or start it outside any other sandbox"
            .into()
    } else {
        UNKNOWN.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_gets_its_own_cure() {
        let apparmor = ("/proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1");
        let filter = ("/proc/self/status", "Name:\tcavvyd\nSeccomp:\t2\nSeccomp_filters:\t1");
        let cases: [(&[_], _, _); 6] = [
            (&[("/proc/sys/user/max_net_namespaces", "0")], true, "user.max_net_namespaces=15000"),
            (&[("/proc/sys/kernel/unprivileged_userns_clone", "0")], false, "userns_clone=1"),
            (&[apparmor, filter], true, "--security-opt seccomp=unconfined"),
            (&[apparmor, filter], false, "flags=(unconfined) { userns, }"),
            (&[filter], false, "RestrictNamespaces"),
            (&[("/proc/sys/user/max_user_namespaces", "10")], false, UNKNOWN),
        ];
        for (files, in_container, cure) in cases {
            let read = |path: &str| Some(files.iter().find(|file| file.0 == path)?.1.to_owned());
            let text = explain(read, in_container);
            assert!(text.contains(cure), "{text}");
        }
    }
}
