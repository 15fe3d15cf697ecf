# Fills the current folder with a git repository and a package `tiny` for pip, npm and cargo, to
# be served at $URL.
mkdir -p build simple/tiny npm crates/ti/ny
cd build

git init -q repository
echo from-git >repository/file
git -C repository add file
git -C repository -c user.name=Test -c user.email=test@example.com commit -qm First
git clone -q --bare repository ../tiny.git
git -C ../tiny.git update-server-info

mkdir tiny-1.0.dist-info
echo 'print("from-pip")' >tiny.py
printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n' >tiny-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >tiny-1.0.dist-info/WHEEL
: >tiny-1.0.dist-info/RECORD
python3 -m zipfile -c ../simple/tiny/tiny-1.0-py3-none-any.whl tiny.py tiny-1.0.dist-info

mkdir package
echo '{"name": "tiny", "version": "1.0.0"}' >package/package.json
echo 'console.log("from-npm")' >package/index.js
tar czf ../npm/tiny.tgz package
cat >../npm/tiny <<END
{"name": "tiny", "dist-tags": {"latest": "1.0.0"},
 "versions": {"1.0.0": {"name": "tiny", "version": "1.0.0", "dist": {"tarball": "$URL/npm/tiny.tgz"}}}}
END

mkdir -p tiny-1.0.0/src
printf '[package]\nname = "tiny"\nversion = "1.0.0"\nedition = "2021"\n' >tiny-1.0.0/Cargo.toml
echo '// from-cargo' >tiny-1.0.0/src/lib.rs
tar czf ../crates/tiny.crate tiny-1.0.0
sum=$(sha256sum ../crates/tiny.crate | cut -d' ' -f1)
echo "{\"dl\": \"$URL/crates/{crate}.crate\"}" >../crates/config.json
echo "{\"name\": \"tiny\", \"vers\": \"1.0.0\", \"deps\": [], \"features\": {}, \"cksum\": \"$sum\"}" \
    >../crates/ti/ny/tiny
