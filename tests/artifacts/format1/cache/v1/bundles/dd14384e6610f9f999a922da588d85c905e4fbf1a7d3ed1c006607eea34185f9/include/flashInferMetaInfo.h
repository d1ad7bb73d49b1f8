// A made-up index in NVIDIA's form.
struct TllmGenFmhaKernelMetaInfo
{
    Data_type mDataTypeQ;
    int mSM; /* first; */
    const unsigned char* mCubin;
    const char *mFuncName;
    unsigned int mTileSizeQ;
    bool m2CtaMma;
};
static const TllmGenFmhaKernelMetaInfo sTllmGenFmhaKernelMetaInfos[] = {
#ifndef EXCLUDE_SM_100
{ DATA_TYPE_BF16, kSM_100f, nullptr, "first", 128, false},
#endif // EXCLUDE_SM_100

{ DATA_TYPE_E4M3, kSM_103, nullptr, "second", -1, true}
};
static const Other sOther[] = {
{ 1, 2 },
};
