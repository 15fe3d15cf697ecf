//! The variables that lead programs to the proxy.

use std::net::SocketAddr;

/// The sandbox's own loopback, where the model's gateway and the project's servers are.
const DIRECT: [&str; 5] = ["localhost", "127.0.0.1", "::1", "0.0.0.0", "cavvy"];
const JAVA_OPTIONS: &str = "JAVA_TOOL_OPTIONS";

/// Any other proxy that `env` names could not be reached, and is replaced.
pub(crate) fn set(env: &mut Vec<(String, String)>, proxy: SocketAddr, has_hosts: bool) {
    let url = format!("http://{proxy}");
    let mut ours = Vec::new();
    for (name, value) in
        [("http_proxy", &url), ("https_proxy", &url), ("no_proxy", &DIRECT.join(","))]
    {
        ours.extend([name.to_owned(), name.to_uppercase()].map(|name| (name, value.clone())));
    }
    // Java and some versions of Node announce these on standard error at every start, so a sandbox
    // that can reach nothing goes without them.
    if has_hosts {
        let (host, port) = (proxy.ip(), proxy.port());
        let java = ["http", "https"]
            .map(|scheme| format!("-D{scheme}.proxyHost={host} -D{scheme}.proxyPort={port}"));
        let given =
            env.iter().rfind(|(name, _)| name == JAVA_OPTIONS).map(|(_, given)| given.clone());
        let java: Vec<_> = given.into_iter().chain(java).collect();
        ours.extend([
            (JAVA_OPTIONS.into(), java.join(" ")),
            ("NODE_USE_ENV_PROXY".into(), "1".into()),
        ]);
    }
    env.retain(|(name, _)| ours.iter().all(|(own, _)| own != name));
    env.append(&mut ours);
}
