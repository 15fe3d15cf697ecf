//! Compiles the link's `.proto` files, which use the public API's messages.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut files = protox::compile(["link.proto", "state.proto"], ["proto", "../../proto"])?;
    for file in files.file.iter_mut().filter(|file| file.package() == "cavvy.v1") {
        file.service.clear();
    }
    let builder = tonic_prost_build::configure().generate_default_stubs(true);
    builder.extern_path(".cavvy.v1", "::cavvy_proto::v1").compile_fds(files)?;
    Ok(())
}
